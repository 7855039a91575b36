import email.message
import gzip
import io
import os
import pickle
import shutil
import signal
import urllib.request
import zipfile

import lookalikes
import numpy as np
import pytest
import torch
from torch_geometric.datasets import Coauthor, Planetoid

from graphfuse._tools.train import ogb_csv
from graphfuse._tools.train.readers import load_dataset

OGB = ("ogbn-arxiv", "ogbn-proteins")


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(ogb_csv, "_CHUNK_ROWS", 25)


def files_under(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def edit(path, change):
    lines = change(gzip.decompress(path.read_bytes()).decode().splitlines())
    path.write_bytes(gzip.compress("".join(f"{line}\n" for line in lines).encode()))


def serve(monkeypatch, content, promised=None):
    """Answer each download with content(file name)."""

    def reply(url, timeout):
        body = io.BytesIO(content(url.rpartition("/")[2]))
        body.headers = email.message.Message()
        body.headers["Content-Length"] = str(promised or len(body.getvalue()))
        return body

    monkeypatch.setattr(urllib.request, "urlopen", reply)


def zipped(folder, stem):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in files_under(folder):
            archive.write(path, f"{stem}/{path.relative_to(folder).as_posix()}")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "write", "reader"),
    [
        ("Cora", lookalikes.write_planetoid, Planetoid),
        ("Physics", lookalikes.write_physics, Coauthor),
    ],
)
def test_reads_what_pyg_reads(tmp_path, name, write, reader):
    write(tmp_path)
    ours, theirs = load_dataset(name, tmp_path), reader(str(tmp_path), name)[0]
    assert torch.equal(ours.x.to_dense(), theirs.x)
    assert torch.equal(ours.edge_index, theirs.edge_index)
    assert torch.equal(ours.y, theirs.y)


@pytest.mark.parametrize(
    ("name", "write", "sizes"),
    [
        ("Cora", lookalikes.write_planetoid, [60, 500, 100]),
        ("Physics", lookalikes.write_physics, [60, 90, 60]),
    ],
)
def test_random_splits(tmp_path, name, write, sizes):
    write(tmp_path)
    dataset = load_dataset(name, tmp_path)
    split = dataset.papers_split(1)
    assert [len(ids) for ids in split] == sizes
    assert len(torch.cat(split).unique()) == sum(sizes)
    assert dataset.y[split.train].bincount().tolist() == [20, 20, 20]
    assert torch.equal(split.train, dataset.papers_split(1).train)
    assert not torch.equal(split.train, dataset.papers_split(2).train)


@pytest.mark.parametrize("part", ["allx", "graph", "ty", "test.index"])
def test_truncated_planetoid_file_is_named(tmp_path, part):
    path = lookalikes.write_planetoid(tmp_path) / f"ind.cora.{part}"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=path.name):
        load_dataset("Cora", tmp_path)


@pytest.mark.parametrize("first", [561, 3], ids=["twice", "training node"])
def test_planetoid_test_nodes_must_be_new(tmp_path, first):
    path = lookalikes.write_planetoid(tmp_path) / "ind.cora.test.index"
    np.savetxt(path, [first, *range(561, 660)], fmt="%d")
    with pytest.raises(ValueError, match=f"{path.name} must list distinct nodes"):
        load_dataset("Cora", tmp_path)


def test_a_stray_planetoid_test_node_is_refused(tmp_path):
    path = lookalikes.write_planetoid(tmp_path) / "ind.cora.test.index"
    np.savetxt(path, [10**9, *range(561, 660)], fmt="%d")
    with pytest.raises(ValueError, match=f"{path.name} lists node 1000000000"):
        load_dataset("Cora", tmp_path)


def test_truncated_physics_file_is_named(tmp_path):
    path = lookalikes.write_physics(tmp_path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{path.name}.* is truncated"):
        load_dataset("Physics", tmp_path)


@pytest.mark.parametrize("name", OGB)
def test_ogb_contents_from_raw_files_and_from_the_cache(tmp_path, monkeypatch, name):
    _, tables = lookalikes.write_ogb(tmp_path, name)
    edges = tables["raw/edge"]
    if name == "ogbn-arxiv":
        x, y = tables["raw/node-feat"], tables["raw/node-label"][:, 0]
    else:
        x, y = np.zeros((30, 8)), tables["raw/node-label"]
        for node in np.unique(edges):
            x[node] = tables["raw/edge-feat"][(edges == node).any(1)].mean(0)
    both_ways = sorted({pair for a, b in edges.tolist() for pair in ((a, b), (b, a))})
    split = [ids[:, 0].tolist() for stem, ids in tables.items() if stem.startswith("split")]
    for _ in range(2):
        dataset = load_dataset(name, tmp_path)
        torch.testing.assert_close(dataset.x, torch.from_numpy(x).float())
        assert dataset.y.tolist() == y.tolist()
        assert sorted(map(tuple, dataset.edge_index.T.tolist())) == both_ways
        assert [ids.tolist() for ids in dataset.public_splits[0]] == split
        monkeypatch.setattr(ogb_csv, "parse", None)


@pytest.mark.parametrize(
    ("stem", "change", "cause"),
    [
        ("raw/edge", lambda rows: rows[:-1], "rows, but num-edge-list"),
        ("raw/edge", lambda rows: [*rows[:-1], "3,30"], "from 0 to 29; found 30"),
        ("raw/edge", lambda rows: [*rows[:40], "-1,2", *rows[41:]], "row 41, column 1"),
        ("raw/edge", lambda rows: [*rows[:-1], "1.5,2"], "whole number"),
        ("raw/edge", lambda rows: [*rows[:-1], "3"], "numbers, but has 1"),
        ("raw/edge", lambda rows: [*rows[:-1], "1,2,3"], "numbers, but has 3"),
        ("raw/edge", lambda rows: [*rows[:25], "1,2,3", *rows[26:]], "line 26 .* has 3"),
        ("raw/edge", lambda rows: ["source,target", *rows], "line 1 .* has 'source'"),
        ("raw/edge", lambda rows: ["# edges", *rows], "line 1 .* has '# edges'"),
        ("raw/edge", lambda rows: ["", *rows[:60], "", "x,2"], "line 63 .* has 'x'"),
        ("raw/edge", lambda rows: [row.replace(",", ";") for row in rows], "line 1 .* comma-sep"),
        ("raw/edge", lambda rows: [row + "," for row in rows], "line 1 .* an empty field"),
        ("raw/edge", lambda rows: [], "No columns"),
        ("raw/edge-feat", lambda rows: rows[:-1], "rows, but num-edge-list"),
        ("raw/edge-feat", lambda rows: rows * 2, "rows, but num-edge-list"),
        ("raw/edge-feat", lambda rows: [row + ",1" for row in rows], "hold 8 .* has 9"),
        ("raw/edge-feat", lambda rows: [*rows[1:], "1e99" + ",1" * 7], "finite"),
        ("raw/node-label", lambda rows: rows[1:], "29 rows, but num-node-list"),
        ("raw/node-label", lambda rows: ["2" + row[1:] for row in rows], "from 0 to 1"),
        ("raw/num-node-list", lambda rows: rows * 2, "one number"),
        ("split/species/test", lambda rows: rows + rows[:1], "already in the split"),
        ("split/species/valid", lambda rows: rows[1:], "incomplete"),
        ("split/species/train", lambda rows: ["0", *rows], "row 1, .* header"),
        ("split/species/valid", lambda rows: ["0", *rows], "row 1, .* header"),
        ("split/species/test", lambda rows: ["0", *rows], "row 1, .* header"),
        ("raw/edge", lambda rows: ["0,1", *rows], "header"),
    ],
)
def test_inconsistent_ogb_file_is_named_and_nothing_is_cached(tmp_path, stem, change, cause):
    folder, _ = lookalikes.write_ogb(tmp_path, "ogbn-proteins")
    edit(folder / f"{stem}.csv.gz", change)
    before = files_under(tmp_path)
    with pytest.raises(ValueError, match=f"{stem}.csv.gz.*{cause}"):
        load_dataset("ogbn-proteins", tmp_path)
    assert files_under(tmp_path) == before


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "is truncated"),
        (lambda path: path.write_text("1,2\n"), "cannot be read: Not a gzipped file"),
    ],
)
def test_damaged_ogb_file_is_named_even_after_caching(tmp_path, damage, cause):
    folder, _ = lookalikes.write_ogb(tmp_path, "ogbn-arxiv")
    load_dataset("ogbn-arxiv", tmp_path)
    damage(folder / "raw/node-feat.csv.gz")
    with pytest.raises((OSError, ValueError), match=f"node-feat.csv.gz {cause}"):
        load_dataset("ogbn-arxiv", tmp_path)


@pytest.mark.parametrize("inner", ["", "arxiv", "ogbn_arxiv"])
def test_ogb_files_may_be_gunzipped_or_one_folder_deeper(tmp_path, inner):
    origin, _ = lookalikes.write_ogb(tmp_path / "origin", "ogbn-arxiv")
    folder = tmp_path / "ogbn_arxiv" / inner
    shutil.copytree(origin, folder)
    for path in folder.glob("raw/*.gz"):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    ours, expected = (load_dataset("ogbn-arxiv", root) for root in (tmp_path, origin.parent))
    assert torch.equal(ours.x, expected.x)
    assert torch.equal(ours.edge_index, expected.edge_index)

    (folder / "raw/edge.csv").write_text("source,target\n")
    with pytest.raises(ValueError, match=r"edge\.csv .* line 1"):
        load_dataset("ogbn-arxiv", tmp_path)
    (folder / "raw/edge.csv").unlink()
    with pytest.raises(FileNotFoundError, match="restore it from OGB's archive"):
        load_dataset("ogbn-arxiv", tmp_path)


def test_ctrl_c_while_parsing_is_not_blamed_on_the_file(tmp_path):
    def interrupt_once(*_):
        monkeypatch.undo()
        signal.default_int_handler(signal.SIGINT, None)

    lookalikes.write_ogb(tmp_path, "ogbn-arxiv")
    with pytest.MonkeyPatch.context() as monkeypatch:
        for method in ("read", "read1"):  # by pandas' version
            monkeypatch.setattr(gzip.GzipFile, method, interrupt_once)
        with pytest.raises(KeyboardInterrupt):
            load_dataset("ogbn-arxiv", tmp_path)


def test_damaged_cache_is_rebuilt(tmp_path):
    folder, _ = lookalikes.write_ogb(tmp_path, "ogbn-arxiv")
    expected = load_dataset("ogbn-arxiv", tmp_path).x
    (cache,) = folder.glob("*.npz")
    content = bytearray(cache.read_bytes())
    content[len(content) // 3] ^= 1
    cache.write_bytes(content)
    with pytest.warns(UserWarning, match="rebuilding"):
        assert torch.equal(load_dataset("ogbn-arxiv", tmp_path).x, expected)


def test_full_disk_leaves_no_cache(tmp_path, monkeypatch):
    def fail(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    lookalikes.write_ogb(tmp_path, "ogbn-arxiv")
    before = files_under(tmp_path)
    monkeypatch.setattr(np, "savez", fail)
    with pytest.warns(UserWarning, match="No space left"):
        assert len(load_dataset("ogbn-arxiv", tmp_path).x) == 30
    assert files_under(tmp_path) == before


def test_downloads(tmp_path, monkeypatch):
    origin, root = tmp_path / "origin", tmp_path / "root"
    content = {
        path.name: path.read_bytes() for path in lookalikes.write_planetoid(origin).iterdir()
    }
    content["ms_academic_phy.npz"] = lookalikes.write_physics(origin).read_bytes()
    content["arxiv.zip"] = zipped(lookalikes.write_ogb(origin, "ogbn-arxiv")[0], "arxiv")
    serve(monkeypatch, content.__getitem__)
    for name in ("Cora", "Physics", "ogbn-arxiv"):
        assert torch.equal(load_dataset(name, root).y, load_dataset(name, origin).y)
    assert len(files_under(root)) == len(files_under(origin))


def test_an_archive_put_in_the_root_is_unpacked_whole_and_kept(tmp_path):
    folder, _ = lookalikes.write_ogb(tmp_path / "origin", "ogbn-proteins")
    only_for_ogb = ("RELEASE_v1.txt", "raw/node_species.csv.gz")
    for name in only_for_ogb:
        (folder / name).write_text(name)
    (tmp_path / "proteins.zip").write_bytes(zipped(folder, "proteins"))
    assert load_dataset("ogbn-proteins", tmp_path).y.shape == (30, 112)
    assert (tmp_path / "proteins.zip").exists()
    assert all((tmp_path / "ogbn_proteins" / name).read_text() == name for name in only_for_ogb)


@pytest.mark.parametrize(
    ("name", "file"), [("Cora", "ind.cora.x"), ("Physics", "phy.npz"), ("ogbn-arxiv", "arxiv.zip")]
)
def test_failed_download_is_named_and_leaves_nothing(tmp_path, monkeypatch, name, file):
    with pytest.raises(OSError, match=f"{file} is missing and could not be downloaded.*no network"):
        load_dataset(name, tmp_path)
    serve(monkeypatch, lambda _: b"half", promised=8)
    with pytest.raises(OSError, match=f"{file}.*after 4 of 8 bytes"):
        load_dataset(name, tmp_path)
    assert not files_under(tmp_path)


def test_incomplete_archive_leaves_nothing(tmp_path, monkeypatch):
    folder, _ = lookalikes.write_ogb(tmp_path / "origin", "ogbn-arxiv")
    (folder / "split/time/test.csv.gz").unlink()
    serve(monkeypatch, lambda _: zipped(folder, "arxiv"))
    with pytest.raises(ValueError, match=r"arxiv\.zip.*test\.csv\.gz"):
        load_dataset("ogbn-arxiv", tmp_path / "root")
    assert not list((tmp_path / "root").iterdir())


def test_a_planetoid_file_cannot_run_code(tmp_path):
    class Making:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "made",)

    lookalikes.write_planetoid(tmp_path)
    (tmp_path / "Cora" / "raw" / "ind.cora.ty").write_bytes(pickle.dumps(Making()))
    with pytest.raises(ValueError, match=r"ind\.cora\.ty.*mkdir, and loading that could run code"):
        load_dataset("Cora", tmp_path)
    assert not (tmp_path / "made").exists()
