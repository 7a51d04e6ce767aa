"""A two-layer network that ships its own tuned kernels in app.db, beside this file.

python app.py --record shapes.csv
gemmgen tune --shapes shapes.csv --db work.db
gemmgen db export app.db --db work.db
python app.py
"""

import argparse
import contextlib
from pathlib import Path

import numpy as np

import gemmgen

DATABASE = Path(__file__).with_name("app.db")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", metavar="CSV", help="write the shapes that are multiplied")
    recording = parser.parse_args().record

    rng = np.random.default_rng(0)
    images = rng.random((96, 784), np.float32)
    first, second = (rng.standard_normal(shape, np.float32) for shape in ((784, 320), (320, 10)))
    bias = rng.standard_normal(320, np.float32)

    with gemmgen.record(recording) if recording else contextlib.nullcontext():
        db = None if recording else DATABASE
        layer = gemmgen.plan(images, first, bias=bias, activation="relu", db=db)
        scores = gemmgen.matmul(layer(images, first), second, db=db)

    expected = np.maximum(images.astype(np.float64) @ first + bias, 0) @ second
    np.testing.assert_allclose(scores, expected, atol=0.01)
    print(f"Classified {len(scores)} images with a kernel from {layer.database or layer.origin}")


if __name__ == "__main__":
    main()
