"""The MODEL and DATA arguments."""

import zipfile
from pathlib import Path
from typing import Any

import keras

from keras_compnet import CompNet, data
from keras_compnet._inputs.listing import SUFFIXES


def load_keras_file(path: Path) -> keras.Model:
    if not path.exists():
        raise FileNotFoundError(f"No such model file: {path}")
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a .keras model file, or is cut short.")
    try:
        return keras.saving.load_model(path, compile=False)
    except (KeyError, TypeError, ValueError, OSError, zipfile.BadZipFile) as error:
        # Keras puts the model's whole configuration in its message, and the cause last.
        raise ValueError(f"Cannot load the model {path}: {str(error).strip().splitlines()[-1][:300]}") from error


def load_compnet(path: Path) -> CompNet:
    model = load_keras_file(path)
    if not isinstance(model, CompNet) or not model.adapted:
        raise ValueError(f"{path} is not a trained CompNet. Make one with `keras-compnet train`.")
    return model


def locate_data(path: Path, split: str) -> Path:
    """`path`, or its subfolder `split` if that holds class folders."""
    if not path.exists():
        raise FileNotFoundError(f"No such folder or CSV file: {path}")
    inner = path / split
    if not inner.is_dir():
        return path
    # "train" is also a vehicle: a folder of that name with photos in it is a class.
    children = [child for child in inner.iterdir() if not child.name.startswith(".")]
    photos = any(child.suffix.lower() in SUFFIXES for child in children)
    return inner if any(child.is_dir() for child in children) and not photos else path


def load_data(path: Path, **options: Any) -> data.Splits:
    return (data.from_folder if path.is_dir() else data.from_csv)(path, **options)
