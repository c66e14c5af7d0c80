"""`save`, and `load` on files and folders, sound or not."""

import json
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import cuquant as cq
from cuquant.checkpoints.files import safetensors_file
from cuquant.cli import main
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32
from tests.support.checkpoint_files import E4M3, LFS_POINTER, write, write_folder, write_gguf
from tests.support.helpers import (
    DTYPES,
    assert_same_bits,
    assert_same_parts,
    normal,
    varied,
    views_of,
)
from tests.support.quantizers import QUANTIZERS, quantizer

INDEX = "model.safetensors.index.json"
SECOND = "model-00002-of-00002.safetensors"
A, B = normal((4, 32), seed=1), normal((4, 32), seed=2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", [{"a": A}, {"b": B}])


def assert_whole(got, want):
    assert repr(got) == repr(want.get())
    assert_same_parts(got, want.get())


@pytest.mark.parametrize("options", QUANTIZERS, ids=str)
def test_every_quantized_array_comes_back_whole(path, options):
    @given(st.lists(st.integers(0, 35), max_size=3), st.sampled_from(DTYPES), st.integers(0, 2))
    def check(shape, dtype, axis):
        shape = [3, 5, *shape][-3:] if isinstance(options.get("block"), tuple) else shape
        q = cq.quantize(varied(shape, dtype), quantizer(options, axis=axis % max(len(shape), 1)))
        cq.save(path, {"w": q})
        assert_whole(cq.load(path)["w"], q)

    check()


@pytest.mark.parametrize("format", ["int8", "nvfp4", "nf4", "mxfp4"])
def test_groups_come_back(path, format):
    q = cq.quantize(varied((3, 32)), format, groups=[1, 0, 1])
    cq.save(path, {"w": q})
    assert_whole(cq.load(path)["w"], q)


def test_arrays_are_saved_from_any_device(path, backend):
    q = cq.quantize(A, "nvfp4")
    cq.save(path, {"q": backend.put(q), "x": backend.put(B.T)})
    assert_whole(cq.load(path)["q"], q)
    assert_same_bits(cq.load(path)["x"], B.T)


def test_plain_arrays_of_any_type_and_strides(path):
    tensors = {name: np.ones((2, 3), dtype) for name, dtype in safetensors_file.DTYPES.items()}
    tensors |= views_of(A) | {"0-d": np.array(2, FLOAT16), "empty": np.zeros((0, 3), E4M3)}
    cq.save(path, tensors | {"big-endian": np.arange(3, dtype=">f4"), "größe": [1.5]})
    loaded = cq.load(str(path))
    for name, array in tensors.items():
        assert loaded[name].dtype == array.dtype and loaded[name].shape == array.shape
        assert loaded[name].tobytes() == array.tobytes()
        assert loaded[name].flags.writeable
    assert (loaded["big-endian"].tolist(), loaded["größe"].tolist()) == ([0, 1, 2], [1.5])


def test_it_is_ordinary_safetensors_and_names_never_collide(path):
    q = cq.quantize(A, "mxfp4")
    cq.save(path, {"w": q, "w.data": B, "w.scales": q})
    assert len(load_file(path)) == 6  # with the record of the name that has a dot
    loaded = cq.load(path)
    assert_whole(loaded["w"], q)
    assert_whole(loaded["w.scales"], q)
    assert_same_bits(loaded["w.data"], B)


def test_a_saved_file_has_the_usual_permissions(path):
    cq.save(path, {})
    path.with_name("usual").touch()
    assert path.stat().st_mode == path.with_name("usual").stat().st_mode


def test_saving_over_a_private_file_keeps_it_private(path):
    cq.save(path, {})
    path.chmod(0o600)
    cq.save(path, {"a": A})
    assert path.stat().st_mode & 0o777 == 0o600


def test_save_and_load_agree_on_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cq.save("~/a.safetensors", {"a": A})
    assert_same_bits(cq.load("~/a.safetensors")["a"], A)


def test_saving_to_a_folder_names_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (".", str(tmp_path)):
        with pytest.raises(IsADirectoryError) as refusal:
            cq.save(folder, {"a": A})
        assert refusal.value.filename == folder
    assert not any(tmp_path.iterdir())


def test_a_version_1_file_still_opens():
    loaded = cq.load(Path(__file__).parents[1] / "data" / "version-1.safetensors")
    values = np.array([[6, -3, 1.5, 0, 0.5], [12, 2, -8, 4, 1]], FLOAT32)
    assert {name: getattr(loaded[name], "format", None) for name in loaded} == {
        "columns": "mxfp8",
        "grouped": "nvfp4",
        "odd": "mxfp4",
        "plain": None,
        "tiles": "fp8_e4m3",
    }
    assert_same_bits(loaded["plain"], values.astype(BFLOAT16))
    assert_same_bits(cq.dequantize(loaded["odd"]), values.astype(FLOAT16))
    for name in ("columns", "grouped", "tiles"):
        np.testing.assert_allclose(cq.dequantize(loaded[name]), values, rtol=1e-6)
    assert (loaded["columns"].axis, loaded["tiles"].block) == (0, (16, 32))
    assert loaded["grouped"].groups.tolist() == [1, 1]


def test_a_version_2_file_still_opens():
    loaded = cq.load(Path(__file__).parents[1] / "data" / "version-2.safetensors")
    symmetric, asymmetric = loaded["symmetric"], loaded["asymmetric"]
    assert (symmetric.format, symmetric.block, symmetric.zero_points) == ("int4", "row", None)
    assert (asymmetric.block, asymmetric.zero_points.tolist()) == (16, [[3], [15]])
    assert_same_bits(cq.dequantize(symmetric), np.array([[-16, 14, 2]], FLOAT16))
    assert_same_bits(cq.dequantize(asymmetric), np.array([[-3, 12, 1], [-30, -2, 0]], BFLOAT16))


def test_a_version_3_file_still_opens():
    loaded = cq.load(Path(__file__).parents[1] / "data" / "version-3.safetensors")
    formats = {name: name for name in ("q4_k", "q5_k", "q6_k", "q5_0")} | {"layer.weight": "nvfp4"}
    for name, format in formats.items():
        values = loaded[f"values of {name.replace('.', ' ')}"]
        assert loaded[name].format == format and values.any()
        assert_same_bits(cq.dequantize(loaded[name], FLOAT32), values)


@pytest.mark.parametrize(("format", "version"), [("nvfp4", "1"), ("int4", "2")])
def test_a_file_has_the_oldest_version_that_holds_it(path, format, version):
    cq.save(path, {"a": cq.quantize(A, "int8"), "b": cq.quantize(B, format)})
    assert safe_open(path, "np").metadata()["cuquant_version"] == version


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"cuquant_version": "5"}, "version 5 .* upgrade"),
        ({"cuquant_version": "1"}, "not valid JSON"),
        ({"cuquant_version": "1", "cuquant_tensors": '{"w": {"parts": {"data": "x"}}}'}, "damaged"),
    ],
)
def test_metadata_that_cannot_be_trusted(path, metadata, reason):
    save_file({"a": A}, path, metadata)
    with pytest.raises(ValueError, match=reason):
        cq.load(path)


@pytest.mark.parametrize(
    ("tensors", "error", "reason"),
    [
        ([A], TypeError, "map names to arrays"),
        ({1: A}, TypeError, "must be a string"),
        ({"a": "text"}, TypeError, "'a' must be an array"),
        ({"a": np.array([object()])}, TypeError, "'a' is object"),
        ({"__metadata__": A}, ValueError, "reserves"),
    ],
)
def test_bad_tensors_are_refused(path, tensors, error, reason):
    with pytest.raises(error, match=f"save: .*{reason}"):
        cq.save(path, tensors)
    assert not list(path.parent.iterdir())


def test_a_failed_save_loses_nothing(path, monkeypatch):
    def fill_the_disk(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("No space left on device")

    cq.save(path, {"a": A})
    monkeypatch.setattr(safetensors_file, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        cq.save(path, {"a": B})
    assert list(path.parent.iterdir()) == [path]
    assert_same_bits(cq.load(path)["a"], A)


@pytest.mark.parametrize("dtype", [BFLOAT16, E4M3])
def test_a_file_can_be_saved_over_itself_and_is_then_stale(path, dtype):
    cq.save(path, {"a": A.astype(dtype)})
    before = cq.load(path)
    cq.save(path, {"0": B, **before})
    assert_same_bits(cq.load(path)["a"], A.astype(dtype))
    with pytest.raises(ValueError, match="has changed"):
        before["a"]


def test_one_tensor_costs_its_own_memory(tmp_path):
    large = np.zeros((2048, 2048), E4M3)
    model = write_folder(tmp_path / "m", [{"small": A, "large": large}, {"other": large}])
    tracemalloc.start()
    checkpoint = cq.load(model)
    assert "large" in checkpoint and len(checkpoint) == 3 and "3 tensors" in repr(checkpoint)
    checkpoint["small"]
    _, small_peak = tracemalloc.get_traced_memory()
    checkpoint["large"]
    _, large_peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert small_peak < 0.1 * large.nbytes < large.nbytes <= large_peak < 1.1 * large.nbytes


def link_into_a_cache(folder):
    for file in list(folder.iterdir()):
        file.symlink_to(file.rename(folder.parent / f"blob-{file.name}"))


def encode_index(encoding):
    return lambda folder: (folder / INDEX).write_text((folder / INDEX).read_text(), encoding)


SAME_MODEL = {
    "as it is": lambda folder: None,
    "no index": lambda folder: (folder / INDEX).unlink(),
    "no config": lambda folder: (folder / "config.json").unlink(),
    "links into a cache": link_into_a_cache,
    "index with a byte order mark": encode_index("utf-8-sig"),
    "index in UTF-16": encode_index("utf-16"),
    "a second copy": lambda folder: write(folder / "consolidated.safetensors", {"a": B}),
    "a stale duplicate": lambda folder: write(folder / SECOND, {"a": B, "b": B}),
    "macOS droppings": lambda folder: (folder / INDEX).rename(folder / f"._{SECOND}"),
    "pickles too": lambda folder: (folder / "pytorch_model.bin").write_bytes(pickle.dumps(1)),
}


@pytest.mark.filterwarnings("ignore:load.*without consolidated.safetensors")
@pytest.mark.parametrize("change", SAME_MODEL)
def test_folders_as_people_have_them(folder, change):
    SAME_MODEL[change](folder)
    loaded = cq.load(folder)
    assert list(loaded) == ["a", "b"]
    assert_same_bits(loaded["a"], A)
    assert_same_bits(loaded["b"], B)


def test_an_index_opens_by_name_and_survives_a_change_of_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    loaded = cq.load(INDEX)
    monkeypatch.chdir(folder.parent)
    assert_same_bits(loaded["b"], B)
    with pytest.raises(KeyError):
        loaded["c"]


def test_a_header_whose_length_starts_like_a_pickle(path):
    header = json.dumps({"a": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}})
    path.write_bytes(b"\x80\x02" + bytes(6) + header.ljust(0x280).encode() + b"\7")
    assert cq.load(path)["a"].tolist() == [7]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def replace(name, contents):
    return lambda folder: (folder / name).write_bytes(contents)


def cut(length):
    return lambda folder: (folder / SECOND).write_bytes((folder / SECOND).read_bytes()[:length])


def point_to(name):
    def damage(folder):
        write(folder.parent / "outside.safetensors", {"a": A})
        shard = name.format(parent=folder.parent)
        (folder / INDEX).write_text(json.dumps({"weight_map": {"a": shard}}))

    return damage


def leave_only(*writers):
    def damage(folder):
        for file in list(folder.iterdir()):
            file.unlink()
        for write_file in writers:
            write_file(folder)

    return damage


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def zipped_pickle(folder):
    with zipfile.ZipFile(folder / SECOND, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Trap()))


def gguf_file(name, length=None):
    def write_file(folder):
        file = write_gguf(folder / name, {"w": (normal((4, 32), FLOAT32), "MXFP4")})
        file.write_bytes(file.read_bytes()[:length])

    return write_file


DAMAGE = [
    ("cut off", cut(-1)),
    ("cut off", cut(20)),
    ("cut off", cut(5)),
    ("empty", cut(0)),
    ("cut off", leave_only(gguf_file("m.gguf", -40))),
    ("cut off", leave_only(gguf_file("m.gguf", 30))),
    ("Git LFS pointer", replace(SECOND, LFS_POINTER)),
    ("Git LFS pointer", replace(INDEX, LFS_POINTER)),
    ("neither safetensors nor GGUF", replace(SECOND, b"<!doctype html><title>403</title>")),
    ("pickle", replace(SECOND, pickle.dumps(Trap()))),
    ("pickle", zipped_pickle),
    ("only in a pickle", leave_only(replace("pytorch_model.bin", pickle.dumps(Trap())))),
    (f"{SECOND} is missing", remove(SECOND)),
    (f"{SECOND} is missing", remove(SECOND, INDEX)),
    ("2.gguf is missing", leave_only(gguf_file("m-00001-of-00002.gguf"))),
    ("several models", leave_only(gguf_file("q4.gguf"), gguf_file("q8.gguf"))),
    (
        "stored twice",
        leave_only(*[lambda f, n=n: write(f / f"{n}.safetensors", {"a": A}) for n in "xy"]),
    ),
    ("holds no", leave_only()),
    ("lacks it", lambda folder: write(folder / SECOND, {"c": B})),
    ("not valid JSON", replace(INDEX, b'{"weight_map": {"a"')),
    ("not valid JSON", replace("config.json", b"\xff\xff\xff")),
    ("no weight_map", replace(INDEX, b'{"weight_map": {"a": 1}}')),
    ("outside its folder", point_to("../outside.safetensors")),
    ("outside its folder", point_to("{parent}/outside.safetensors")),
    ("outside its folder", point_to("..\\outside.safetensors")),
    ("outside its folder", point_to("..")),
]


@pytest.mark.parametrize(("cause", "damage"), DAMAGE, ids=[row[0] for row in DAMAGE])
def test_damage_gets_one_line_that_names_the_cause(folder, cause, damage, capsys):
    damage(folder)
    with pytest.raises(ValueError, match=cause):
        cq.load(folder)
    target = folder.with_name("target")
    for command in (["convert", target, "--format=mxfp4"], ["compare"]):
        assert main([command[0], str(folder), *map(str, command[1:])]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line.replace(str(folder.parent), "")
    assert not target.exists()


def test_missing_files_and_folders(path, capsys):
    with pytest.raises(FileNotFoundError, match="saved"):
        cq.load(path)
    with pytest.raises(FileNotFoundError, match="No such folder"):
        cq.save(path / "inside.safetensors", {})
    assert main(["compare", str(path)]) == 1
    assert capsys.readouterr().err == f"cuquant compare: {path}: No such file or directory\n"
