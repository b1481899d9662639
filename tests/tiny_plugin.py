"""Loaded as a plugin: a backbone that trains in a second, and methods that fail in each way."""

import os
import signal
import time

import torch
from tiny import TinyNetwork

from tta_bench import Adapter, NotApplicable, register_backbone, register_method


@register_backbone("tiny", recipe=lambda dataset: {"epochs": 4, "lr": 0.02, "batch_size": 4})
def build_tiny_network(classes):
    return TinyNetwork(logit_count=classes)


@register_method("raises")
class RaisingMethod(Adapter):
    def adapt(self, images):
        if not os.environ.get("TINY_SKIP_FAILURE"):
            raise ValueError("no <b>luck</b>")


@register_method("allocates-too-much")
class OutOfMemoryMethod(Adapter):
    def adapt(self, images):
        torch.empty(2**50)


@register_method("nan")
class NanMethod(Adapter):
    def predict(self, images):
        return self.model(images) * float("nan")


@register_method("dies")
class KilledMethod(Adapter):
    def adapt(self, images):
        os.kill(os.getpid(), signal.SIGKILL)


@register_method("declines")
class NotApplicableMethod(Adapter):
    def setup(self):
        raise NotApplicable("it is Tuesday")


@register_method("slow")
class SlowMethod(Adapter):
    """Random and stateful, and slow enough to interrupt."""

    def adapt(self, images):
        print("stepping")
        time.sleep(0.05)
        self.model.decoder[-1].bias.data += torch.randn(()) / 8
