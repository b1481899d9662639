"""Benchmark test-time adaptation on a trained Hugging Face segmentation model.

hf download nvidia/segformer-b0-finetuned-cityscapes-1024-1024 --local-dir segformer-b0
python examples/segformer.py segformer-b0 cityscapes --size 512x1024

The model's labels must be the dataset's classes, in the same order. Nothing is trained, so a test split is enough.
"""

import argparse

import tta_bench


def main() -> None:
    """Run the sweep, print its table, and write the report."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", help="what `save_pretrained` wrote, for both the model and its image processor")
    parser.add_argument("dataset", help="a registered name, or a directory with a dataset.toml")
    parser.add_argument("--size", help="the input size, as in 512 or 512x1024")
    parser.add_argument("--methods", default="tent,eta,sar")
    parser.add_argument("--out", default="results/segformer")
    arguments = parser.parse_args()
    result = tta_bench.run(
        backbones=["huggingface"],
        set={"huggingface": {"directory": arguments.directory}},
        datasets=[arguments.dataset],
        methods=arguments.methods,
        size=arguments.size,
        out=arguments.out,
    )
    print(tta_bench.table(result.out))
    print(tta_bench.write_report(result.out))


if __name__ == "__main__":
    main()
