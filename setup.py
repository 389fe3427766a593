"""Package metadata. Tool settings are in pyproject.toml."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
# These two are top-level folders in the repository, and subpackages once installed.
MOUNTED = {"paddle_trainers.callbacks": "callbacks", "paddle_trainers.metrics": "metrics"}
# Flower holds protobuf below 7, and the message classes of sentencepiece 0.2.3 do not import with that.
FLOWER = [f"{need}; python_version >= '3.11'" for need in ("flwr==1.42.0", "sentencepiece<0.2.3")]

setup(
    name="paddle-trainers",
    version=re.search(r'__version__ = "(.+)"', (ROOT / "paddle_trainers/__init__.py").read_text("utf-8"))[1],
    description="Fast, exact fine-tuning for PaddlePaddle, with benchmark reports and a performance gate",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10,<3.13",
    packages=sorted({*find_packages(include=["paddle_trainers", "paddle_trainers.*"]), *MOUNTED}),
    package_dir=MOUNTED,
    package_data={"": ["py.typed", "*.pyi", "*.cc", "*.h", "*.css", "*.jinja"]},
    install_requires=[
        "paddlenlp==3.0.0b4",
        # PaddleNLP imports these five, and does not ask for versions that work.
        "aistudio-sdk==0.2.6",
        "datasets>=3",
        "pyarrow<22",
        "pip",
        "setuptools",
        "chardet>=7",
        "filelock>=3.15",
        "fsspec",
        "gguf>=0.19",
        "huggingface_hub>=0.26",
        "jinja2>=3.1.6",  # earlier sandboxes can be escaped
        "json5",
        "lazy_loader>=0.4",
        "ml_dtypes",
        "numpy",
        "openpyxl>=3.1,<3.2",  # data/io/sheets.py uses its row parser, which is private
        "psutil",
        "pydantic>=2",
        "regex",
        "rouge",
        "rouge-score",
        "ruamel.yaml",
        "ruptures>=1.1.10",
        "sacrebleu",
        "safetensors>=0.4.1",  # the first to read bfloat16
        "scikit-learn",
        "scipy",
        "sentencepiece",
        "tokenizers>=0.21",
        "tqdm",
        "typing_extensions",
    ],
    extras_require={
        # The two Paddle wheels overwrite each other, so neither can be a plain requirement.
        "cpu": ["paddlepaddle>=3.0,<4"],
        "gpu": ["paddlepaddle-gpu>=3.0,<4"],
        "s3": ["s3fs"],
        "gcs": ["gcsfs"],
        "federated": FLOWER,
        "test": [
            "pytest",
            "pytest-xdist",
            "s3fs",
            "moto[s3]",
            "flask-cors",
            "tensorboardX",
            "ruff",
            "mypy",
            "import-linter",
            "types-psutil",
            *FLOWER,
        ],
    },
    entry_points={"console_scripts": ["paddle-trainers = paddle_trainers.cli.main:main"]},
)
