"""Files in `torch.save`'s format, whole and damaged, made without torch."""

import io
import zipfile

from eaglejax.checkpoint.torch_file import open_torch_file
from eaglejax.errors import EaglejaxError
from tests.models.folders import GOLDEN

SAMPLE = GOLDEN / "eagle3-narrow/head/pytorch_model.bin"


def sample_entries():
    with zipfile.ZipFile(SAMPLE) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(entries, compression=zipfile.ZIP_STORED):
    """With valid checksums, so that damage inside an entry reaches the pickle reader."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(f"archive/{name}", data)
    return buffer.getvalue()


def read_all(path):
    return {name: tensor.read().copy() for name, tensor in open_torch_file(path).items()}


def spliced(data, edits):
    """Each edit is a place, a number of bytes to drop there, and the bytes to put in."""
    for place, dropped, inserted in edits:
        start = place % max(len(data), 1)
        data = data[:start] + inserted + data[start + dropped :]
    return data


def loads_or_is_refused(path):
    """Whether it loaded. Anything but a one-line refusal is a fault."""
    try:
        read_all(path)
    except EaglejaxError as error:
        message = str(error)
    else:
        return True
    assert len(message.splitlines()) == 1, message
    return False
