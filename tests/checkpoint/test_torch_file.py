import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoint.torch_files import (
    SAMPLE,
    loads_or_is_refused,
    read_all,
    sample_entries,
    spliced,
    zipped,
)
from tests.models.folders import refused

ENTRIES = sample_entries()
EDITS = st.lists(
    st.tuples(st.integers(-2500, 2500), st.integers(0, 8), st.binary(max_size=8)),
    min_size=1,
    max_size=3,
)
AXES = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), max_size=3)  # size and stride


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("torch") / "pytorch_model.bin"


def assert_same(read, saved):
    assert list(read) == list(saved)
    for name, tensor in saved.items():
        assert f"torch.{read[name].dtype}" == str(tensor.dtype)
        np.testing.assert_array_equal(
            read[name].astype(float), tensor.detach().double().numpy(), strict=True
        )


@given(
    dtype=st.sampled_from(["float16", "bfloat16", "float32", "float64", "int64", "bool"]),
    views=st.lists(st.tuples(st.integers(0, 40), AXES), min_size=1, max_size=4),
    protocol=st.sampled_from([2, 4]),
)
def test_any_views_of_one_storage_read_as_torch_saved_them(torch, path, dtype, views, protocol):
    storage = (torch.arange(100) * 37 % 101 // 3 / 4).to(getattr(torch, dtype))
    saved = {
        f"view.{i}": storage.as_strided([n for n, _ in axes], [step for _, step in axes], offset)
        for i, (offset, axes) in enumerate(views)
    }
    torch.save(saved, path, pickle_protocol=protocol)
    assert_same(read_all(path), saved)


def test_a_module_s_state_dict_and_its_parameters(torch, path):
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4))
    for saved in (module.state_dict(), dict(module.named_parameters())):
        torch.save(saved, path)
        assert_same(read_all(path), saved)


def test_a_file_saved_without_checksums(torch, path):
    saved = {"weight": torch.arange(5.0)}
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(saved, path)
    assert_same(read_all(path), saved)


def test_other_things_that_torch_saves_are_refused(torch, path):
    cases = [
        ("flat state dict", {"state_dict": {"a": torch.ones(1)}}, {}),
        ("does not hold a state dict", torch.ones(1), {}),
        ("torch.nn.modules.linear.Linear", torch.nn.Linear(1, 1), {}),
        ("quantised", {"a": torch.ones(1).to(torch.float8_e4m3fn)}, {}),
        ("larger than the file", {"a": torch.ones(1).expand(2**20, 2**20)}, {}),
        ("before 1.6", {"a": torch.ones(1)}, {"_use_new_zipfile_serialization": False}),
    ]
    for cause, saved, options in cases:
        torch.save(saved, path, **options)
        with refused(cause):
            read_all(path)


@pytest.mark.parametrize("protocol", [2, 4])
def test_code_in_the_file_is_never_run(path, tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path.write_bytes(zipped({"data.pkl": pickle.dumps({"a": MakesFolder()}, protocol)}))
    with refused("mkdir"):
        read_all(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "entries",
    [
        {"data.pkl": b"\x80\x02Nr\xff\xff\xff\x7f"},  # an index that would size a memo table
        {"data.pkl": b"\x80\x04\x8e" + (2**40).to_bytes(8, "little")},  # a terabyte of bytes
        {"data.pkl": b"\x80\x02})" + b"q\x00h\x00\x86" * 200 + b"Ns."},  # a key of 2**200 parts
        {"data.pkl": b"}" * 2**21},
        ENTRIES | {"data/3": b"short"},
        ENTRIES | {"byteorder": b"big"},
    ],
)
def test_a_malformed_archive_is_refused_in_little_memory(path, entries):
    path.write_bytes(zipped(entries))
    tracemalloc.start()
    with refused("damaged"):
        read_all(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_a_refusal_quotes_little_of_the_file(path):
    path.write_bytes(zipped({"data.pkl": b"\x80\x02c" + b"a" * 10**5 + b"\nb\n."}))
    with pytest.raises(ValueError, match=r"refers to 'a{99}'; only plain tensors"):
        read_all(path)


def test_a_compressed_archive_is_refused(path):
    path.write_bytes(zipped(ENTRIES, zipfile.ZIP_DEFLATED))
    with refused("compressed"):
        read_all(path)


def test_a_flipped_bit_in_a_tensor_is_noticed(path):
    data = bytearray(SAMPLE.read_bytes())
    data[data.index(ENTRIES["data/3"]) + 100] ^= 1
    path.write_bytes(data)
    with refused("damaged", "CRC"):
        read_all(path)


@settings(max_examples=30)
@given(kept=st.integers(0, SAMPLE.stat().st_size - 1))
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes(SAMPLE.read_bytes()[:kept])
    with refused("truncated"):
        read_all(path)


@pytest.mark.filterwarnings("ignore:invalid escape sequence")  # pickletools, on a damaged string
@given(edits=EDITS)
def test_damage_to_the_archive_or_its_pickle_never_crashes(path, edits):
    pickled = spliced(ENTRIES["data.pkl"], edits)
    for data in (spliced(SAMPLE.read_bytes(), edits), zipped(ENTRIES | {"data.pkl": pickled})):
        path.write_bytes(data)
        loads_or_is_refused(path)
