"""The rules of the `Adapter` interface that `check` tests."""

import copy
import traceback
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tta_bench.adaptation.adapter import overrides_hook
from tta_bench.conformance.findings import Finding
from tta_bench.conformance.fixtures import generate_scenes
from tta_bench.core.errors import NotApplicable
from tta_bench.core.sizes import ImageSize
from tta_bench.engine.capture_check import find_capture_obstacle, format_location, list_method_files
from tta_bench.engine.session import Session, check_finite
from tta_bench.engine.source_model import SourceModel
from tta_bench.engine.state import StateSummary, list_changed_names, summarize_state

STEP_COUNT = 2
CUDA_TOLERANCE = 1e-3  # in logits: some CUDA backward kernels accumulate in no fixed order
MAX_LISTED_NAMES = 3
LOGIT_OFFSET = 4.0
SOFTMAX_RULE = "treats multi-class logits as a softmax"
CAPTURE_RULE = "can be replayed as a CUDA graph"


class CheckFailedError(Exception):
    """The rule does not hold. The message says what to change."""


class CheckSkippedError(Exception):
    """The failure of another rule hides this rule's result."""


class MethodChecker:
    """Tests one method on generated images.

    Args:
        session: A new session of the method.
        size: The size of the images.
        is_baseline: Whether the method is the unadapted model, which is meant to change nothing.
    """

    def __init__(self, session: Session, size: ImageSize, *, is_baseline: bool) -> None:
        self.session, self.size, self.is_baseline = session, size, is_baseline
        images = generate_scenes(7, size, seed=0, is_multiclass=session.logit_count > 1)[0].to(session.source.device)
        self.source_images, self.image, self.batch = images[:4], 0.8 * images[4:5], 0.8 * images[5:]
        self.tolerance = CUDA_TOLERANCE if session.source.device.type == "cuda" else 0

    def run_rules(self) -> list[Finding]:
        """Return one finding per rule. Raises `NotApplicable` if the method does."""
        rules = {
            "is deterministic": self._check_determinism,
            "leaves nothing behind after a reset": self._check_reset,
            "predicts without changing state": self._check_pure_prediction,
            "stays finite on blank and saturated images": self._check_extreme_images,
            "changes the prediction": self._check_prediction_changes,
        }
        # A method that breaks one of these may still be correct.
        advisory_rules = {SOFTMAX_RULE: self._check_offset_invariance} if self.session.logit_count > 1 else {}
        advisory_rules[CAPTURE_RULE] = self._check_capture
        first_finding = self._run_rule("runs", self._run_reference_episodes)
        if first_finding.status != "ok":
            return [first_finding, *(Finding(rule, "skipped") for rule in (*rules, *advisory_rules))]
        findings = [first_finding, *(self._run_rule(rule, check_rule) for rule, check_rule in rules.items())]
        for rule, check_rule in advisory_rules.items():
            finding = self._run_rule(rule, check_rule)
            findings.append(replace(finding, status="note") if finding.detail else finding)
        return findings

    def _run_rule(self, rule: str, check_rule: Callable[[], str | None]) -> Finding:
        try:
            return Finding(rule, "ok", check_rule() or "")
        except NotApplicable:
            raise
        except CheckFailedError as error:
            return Finding(rule, "failed", str(error))
        except CheckSkippedError as error:
            return Finding(rule, "skipped", str(error))
        except Exception as error:
            return Finding(rule, "failed", f"it raised {self._describe_error(error)}")

    def _describe_error(self, error: Exception) -> str:
        """Format the error with the innermost line of its traceback that is in the method's own files."""
        method_files = list_method_files(self.session.method)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in method_files]
        message = f"{type(error).__name__}: {error}".partition("\n")[0]
        return message + format_location(frames[-1].filename, frames[-1].lineno) if frames else message

    def _matches_first_episode(self, logits: Tensor) -> bool:
        expected = self.first_logits
        return logits.shape == expected.shape and torch.allclose(logits, expected, rtol=0, atol=self.tolerance)

    def _predict_logits(self, images: Tensor) -> Tensor:
        logits = self.session.predict(images, "check")[0]
        check_finite(logits.isfinite().all())
        return logits

    def _run_episode(self, images: Tensor, step_count: int = STEP_COUNT) -> Tensor:
        self.session.reset("check")
        for step in range(step_count):
            self.session.adapt(images, step)
        return self._predict_logits(images)

    def _summarize_persistent_state(self) -> StateSummary:
        """Summarize the state that no reset restores."""
        roots = {"class": self.session.method, "self.prepared": self.session.prepared}
        return summarize_state(self.session.method, roots)

    def _summarize_adapter_state(self) -> StateSummary:
        return summarize_state(self.session.method, {"self": self.session.adapter})

    def _prepare_session(self) -> None:
        if overrides_hook(self.session.method, "prepare"):
            self.session.prepare(image[None].clone() for image in self.source_images)

    def _run_reference_episodes(self) -> None:
        """Run the episodes that later rules compare, with a batch, a short batch, and a batch it did not adapt to."""
        unprepared_state = self._summarize_persistent_state()
        self._prepare_session()
        prepared_state = self._summarize_persistent_state()
        self.first_logits = self._run_episode(self.image)
        self.repeated_logits = self._run_episode(self.image)
        self.batch_logits = self._run_episode(self.batch, step_count=1)
        self.session.adapt(self.image, "short batch")
        self._predict_logits(self.batch)
        self.is_repeatable = self._matches_first_episode(self.repeated_logits)
        self.is_order_independent = self._matches_first_episode(self._run_episode(self.image))
        self.leaked_names = [
            name
            for name in list_changed_names(unprepared_state, prepared_state)
            if not name.startswith("self.prepared")
        ]
        self.leaked_names += list_changed_names(prepared_state, self._summarize_persistent_state())

    def _check_determinism(self) -> None:
        if self.is_repeatable:
            return
        if self.leaked_names:
            raise CheckSkippedError("two equal episodes differ, perhaps only by state that survives a reset")
        difference = (self.first_logits - self.repeated_logits).abs().max()
        raise CheckFailedError(
            f"two equal episodes differ by up to {difference:.2g} in a logit. Look for an unseeded random generator, "
            "the clock, or state in another module. The global generators are seeded."
        )

    def _check_reset(self) -> None:
        if self.leaked_names:
            raise CheckFailedError(
                f"{_format_names(self.leaked_names)} changed, which no reset undoes. "
                "Keep state on `self`, from `setup` on."
            )
        if self.is_repeatable and not self.is_order_independent:
            raise CheckFailedError(
                "an image's result depends on the images before the reset. Look for a cache or a file."
            )

    def _check_pure_prediction(self) -> None:
        self.session.reset("check")
        for step in range(STEP_COUNT):
            self.session.adapt(self.image, step)
            state = self._summarize_adapter_state()
            self._predict_logits(self.batch[:1])
            if changed_names := list_changed_names(state, self._summarize_adapter_state()):
                raise CheckFailedError(f"predict changed {_format_names(changed_names)}. Move that into `adapt`.")
        is_comparable = not self.leaked_names and self.is_repeatable and self.is_order_independent
        if is_comparable and not self._matches_first_episode(self._predict_logits(self.image)):
            raise CheckFailedError(
                "predicting between the steps changed the result. Move what `predict` changes into `adapt`."
            )

    def _check_extreme_images(self) -> None:
        black = torch.zeros_like(self.image)
        images = {"black": black, "grey": black + 0.5, "white": black + 1, "saturated": (self.image > 0.4).float()}
        for name, image in images.items():
            try:
                self._run_episode(image)
            except FloatingPointError as error:
                raise CheckFailedError(
                    f"non-finite logits on a {name} image. Look for a mean of no pixels, a division by a standard "
                    "deviation of 0, or a logarithm or square root of 0."
                ) from error
            except Exception as error:
                raise CheckFailedError(f"on a {name} image it raised {self._describe_error(error)}") from error

    def _check_prediction_changes(self) -> str | None:
        source = self.session.source
        source.snapshot.restore()
        with torch.no_grad():
            predictions = (self.first_logits, self.image), (self.batch_logits, self.batch)
            has_changed = any(not torch.equal(logits, source.model(images)) for logits, images in predictions)
        if self.is_baseline and not has_changed:
            return "it changes nothing, as the source model should"
        if not has_changed:
            raise CheckFailedError(
                "every logit is the source model's. Check the spelling of `adapt`, whether the loss selects any "
                "pixel, and the learning rate."
            )
        if not self.session.is_stateless and torch.equal(self.first_logits, self._run_episode(self.image, 0)):
            return "but its steps made no difference: the change is all from `setup` or `predict`"
        return None

    def _check_offset_invariance(self) -> str | None:
        """Add one constant to every class's logit, which changes a sigmoid or a threshold at 0, but no softmax."""
        session, source = self.session, self.session.source
        session.release_adapter()
        model = copy.deepcopy(source.model)
        with torch.no_grad():
            unadapted = model(self.image) if session.is_stateless else self._run_episode(self.image, 0)
        model.register_forward_hook(lambda module, inputs, logits: logits + LOGIT_OFFSET)
        offset_source = SourceModel(model, source.device, source.pass_counter)
        offset_session = Session(offset_source, session.method, session.options, session.seed)
        checker = MethodChecker(offset_session, self.size, is_baseline=self.is_baseline)
        checker._prepare_session()
        adaptation_change, offset_change = (
            (logits.softmax(1) - self.first_logits.softmax(1)).abs().mean()
            for logits in (unadapted, checker._run_episode(self.image))
        )
        if not self.is_repeatable or offset_change <= 0.05 * adaptation_change + 1e-6:
            return None
        return (
            f"adding {LOGIT_OFFSET:g} to every class's logit changed its probabilities. Unless that is intended, "
            "look for binary code: a sigmoid, a comparison with 0, or a binary cross-entropy."
        )

    def _check_capture(self) -> str | None:
        obstacle = find_capture_obstacle(self.session, self.image)
        return obstacle and f"no, so it runs eagerly on a GPU: {obstacle}"


def _format_names(names: list[str]) -> str:
    listed_names = ", ".join(f"`{name}`" for name in names[:MAX_LISTED_NAMES])
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names
