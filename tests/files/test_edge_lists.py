import gzip
import io

import numpy as np
import pandas as pd
import pytest

from graphfuse._tools import files
from graphfuse._tools.cli.bench import read_graph
from graphfuse._tools.files.edges import Reading

ROWS = [(30, -5, 0.5), (7, 30, 2.25), (1000, 7, 1.0)]
EDGES = [[2, 1, 3], [0, 2, 1]]  # the ids renumbered in their order


def table(form, header="", end="\n"):
    return end.join([header] * bool(header) + [form.format(*row) for row in ROWS]) + end


def saved_by_numpy():
    np.savetxt(text := io.StringIO(), ROWS)
    return text.getvalue()


FRAME = pd.DataFrame(ROWS, columns=["source", "target", "weight"])
UNWEIGHTED = {
    "plain.csv": table("{},{}"),
    "header.csv": table("{},{}", "node_1,node_2"),
    "backwards.csv": table("{1},{0}", "To,From"),
    "snap.txt": "# Nodes: 4 Edges: 3\n# FromNodeId\tToNodeId\n" + table("{}\t{}"),
    "aligned.edges": table("  {:5}   {:5} "),
    "remarks.txt": table("{} {} # a remark, with a comma"),
    "unfinished.csv": table("{},{}").rstrip(),
    "indented.tsv": table("\t{}\t{}"),
    "more.csv": table('{},{},"Zoë, #1",2020', "src,dst,by,year"),
    "cells.csv": table('{},{},"two\n\n#lines\n"', "source,target,note"),
    "tags.csv": table('"#ml",C#,{},{}', "tag,language,source,target"),
    "numbered.csv": table("9,{},{}", "#,source,target"),
    "suffixed.csv": table("{1},{0}", "dst_id,Source Node"),
    "remarks.tsv": table("{}\t{}\t# a remark"),
    "papers.cites": table("{}\t{}"),
    "out.konect": "% asym unweighted\n% 3 4 4\n" + table("{} {}"),
    "networkx.edgelist": table("{} {} {{}}"),
    "excel.csv": "sep=;\r\n" + table("{};{}", "source;target"),
    "r.txt": '"from" "to"\n"1" 30 -5\n"2" 7 30\n"3" 1000 7\n',
    "directed.txt": "# A directed graph, not undirected\n# undirected: false\n" + table("{} {}"),
    "pipes.dat": table("{}|{}"),
    "scored.csv": table("{},{},{}", "id1,id2,score"),
    "string.tsv": table("{}\t{}\t0\t{}", "#node1\tnode2\tfusion\tcombined_score"),
    "indexed.csv": pd.DataFrame(ROWS).iloc[:, :2].to_csv(),
    "gaps.csv": table("{},{}", "source,target", "\n \n\n"),
    "long.txt": table("{}000000000000000000000 {}000000000000000000000"),
}
WEIGHTED = {
    "plain.tsv": table("{}\t{}\t{}"),
    "spaced.csv": table("{}, {}, {}", "a, b, Weight"),
    "quoted.csv": table('"{}","{}","{}"', '"source","target","weight"'),
    "semicolons.CSV": table("{};{};{}", "Source;Target;Weight"),
    "spreadsheet.csv": "\ufeff,,,\r\n" + table("{},{},{},", "source,target,weight,", "\r\n,,,\r\n"),
    "empty-column.tsv": table("{}\t{}\t{}\t", end="\n\n"),
    "old-mac.csv": table("{},{},{}", end="\r"),
    "numpy.txt": saved_by_numpy(),
    "commented.txt": table("{2} {0} {1}", "# weight source target"),
    "pandas.csv": FRAME.to_csv(),
    "shuffled.csv": FRAME[["weight", "target", "source"]].to_csv(index=False),
    "commas.csv": table("{};{};{}", "source;target;weight").replace(".", ","),
    "commas.txt": table("{} {} {}").replace(".", ","),
    "out.timed": "% asym posweighted\n" + table("{} {} {} 1700000000"),
    "networkx.txt": table("{} {} {{'colour': 'red', 'weight': {}}}"),
    "packed.csv.gz": table("{},{},{}"),
}


def write(path, text):
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.mark.parametrize("name", UNWEIGHTED | WEIGHTED)
def test_every_form_is_the_same_graph(tmp_path, name):
    edges, weight, num_nodes = read_graph(write(tmp_path / name, (UNWEIGHTED | WEIGHTED)[name]))
    assert (edges.tolist(), num_nodes) == (EDGES, 4)
    assert (weight is None) if name in UNWEIGHTED else (weight.tolist() == [0.5, 2.25, 1.0])


def test_ids_are_compared_as_whole_numbers(tmp_path):
    text = f"{2**63},{2**63 + 1}\n0100000,1e+05\n"
    assert read_graph(write(tmp_path / "g.csv", text))[0].tolist() == [[1, 0], [2, 0]]


NAMES = ["007", "7", "NA", "Zoë", "nan", "x y"]  # in their order


@pytest.mark.parametrize("header", ["", "source,target\n", "name1,name2\n", "# from,to\n"])
def test_names_stay_text(tmp_path, header):
    text = header + "".join(f"{NAMES[(i + 4) % 6]},{NAMES[(i + 5) % 6]}\n" for i in range(6))
    edges, _, num_nodes = read_graph(write(tmp_path / "g.csv", text))
    assert (edges.tolist(), num_nodes) == ([[4, 5, 0, 1, 2, 3], [5, 0, 1, 2, 3, 4]], 6)


def test_names_in_another_encoding_stay_apart(tmp_path):
    (tmp_path / "g.csv").write_bytes("é,è\nè,ê\n".encode("cp1252"))
    assert read_graph(tmp_path / "g.csv")[0].tolist() == [[1, 0], [0, 2]]


RATINGS = "userId,movieId,rating,time\n1,1,4.0,17\n2,1,3.5,18\n"


@pytest.mark.parametrize(
    ("text", "flag", "reading", "edges"),
    [
        ("0,1\n7,8\n", "--header or --no-header", Reading(header=True), [[0], [1]]),
        ("0,1\n7,8\n", "--header or --no-header", Reading(header=False), [[0, 2], [1, 3]]),
        ("a,b\nc,d\n", "--header or --no-header", Reading(header=False), [[0, 2], [1, 3]]),
        ("n1,n2\nn3,n4\n", "--header or --no-header", Reading(header=True), [[0], [1]]),
        ("user,item\n1,1\n2,1\n", "--bipartite", Reading(bipartite=True), [[0, 1], [2, 2]]),
        ("user,item\n1,1\n2,1\n", "--columns", Reading(columns=("item", "user")), [[0, 0], [0, 1]]),
        (RATINGS, "--columns", Reading(None, ("1", "2", "3"), True), [[0, 1], [2, 2]]),
        ("a likes b\nb likes c\n", "--columns", Reading(columns=("1", "3")), [[0, 1], [1, 2]]),
        ("1,2,3,4\n", "--columns", Reading(columns=("4", "1")), [[1], [0]]),
    ],
)
def test_a_flag_settles_what_a_file_cannot_tell(tmp_path, text, flag, reading, edges):
    with pytest.raises(ValueError, match=flag):
        read_graph(path := write(tmp_path / "g.csv", text))
    assert read_graph(path, reading)[0].tolist() == edges


@pytest.mark.parametrize("columns", [("0", "1"), ("userId", "film"), ("1", "userId"), ("1", "5")])
def test_columns_that_are_not_there(tmp_path, columns):
    with pytest.raises(ValueError, match=r"columns are 1 to 4|twice"):
        read_graph(write(tmp_path / "g.csv", RATINGS), Reading(columns=columns))


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("1 2\n2 3\n", 2),
        ("# Undirected graph: g\n1 2\n2 3\n", 4),
        ("# Directed graph: g\n1 2\n2 3\n", 2),
        ("% sym unweighted\n1 2\n2 3\n", 4),
        ("% bip unweighted\n1 1\n2 1\n", 4),
        ("Source,Target,Type\n1,2,Undirected\n2,3,Directed\n", 3),
    ],
)
def test_the_files_word_on_direction_holds_unless_a_flag_is_given(tmp_path, capsys, text, count):
    path = write(tmp_path / "g.txt", text)
    counts = [read_graph(path, Reading(directed=x))[0].shape[1] for x in (None, True, False)]
    assert counts == [count, 2, 4]
    assert capsys.readouterr().err.count("--directed") == (count > 2)


def test_one_edge(tmp_path):
    path = write(tmp_path / "g.csv", "source,target,weight,note\n1,2,3,a")
    assert read_graph(path)[1].tolist() == [3]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (table("{},{}", "u,v"), "reading u as the source and v as the target"),
        (table("{},{}"), ""),
        (table("{},{},{}"), "reading its third column as weights"),
        (table("{},{},{}", "source,target,time"), "ignoring the column time"),
    ],
)
def test_what_is_assumed_or_skipped_is_said(tmp_path, capsys, text, note):
    read_graph(write(tmp_path / "g.csv", text))
    assert capsys.readouterr().err.partition("g.csv: ")[2].strip() == note


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# user_id item_id\n1 1\n1 2\n", "--bipartite"),
        ("User ID,Item ID\n1,1\n", "--columns 'User ID' 'Item ID'"),
        ("1,2,2020-01-01\n", "--columns"),
        ("", "no edges"),
        ("# only this\n,,\n", "no edges"),
        ("source,target\n", "no edges"),
        ("1,2\n\n3", "line 3 is '3': expected 2 columns as in the first row, not 1"),
        ("1,2\n3,", "line 2 is '3,': '' is no node id"),
        ("1,2\n3,4,5\n", "line 2 .* expected 2 columns as in the first row, not 3"),
        ("source,target\n1,2,3\n", "line 2 .* expected 2 columns"),
        ("source,target,note\n1,2,a\n3,4", "line 3 .* expected 3 columns"),
        ("1,2,1\n3,4,\n", "line 2 .* a weight must be a number"),
        ("1;2;1,234\n", "line 1 .* decimals or thousands"),
        ("1;2;0.5\n2;3;0,5\n", "line 2 .* decimals or thousands"),
        ("1,2,nan\n", "a weight must be a number"),
        ("n/a,2\n3,4\n", "line 1 .* whole numbers, but one is 'n/a'"),
        ("1,2\n#N/A,3\n", "line 2 .* '#N/A' is no node id"),
        ("a,b\nb,#REF!\n", "line 2 .* '#REF!' is no node id"),
        ('source,target,note\n1,2,"a\n2,3,b\n', "line 2 .* never closed"),
        ("source,target,\n1,2,5\n", "line 2 .* first line has nothing"),
        ("id,source,weight\n1,2,3\n", "names no source and target"),
        ("1,2.5\n", "whole numbers, but one is '2.5'"),
        ("1,1.23457E+11\n", "lost its last digits"),
        ("a;b\nb;1,23457E+11\n", "line 2 .* lost its last digits"),
        ("1,2,,4\n5,6,7,8\n", "--columns"),
        ("1,2,\n3,4,0.5\n", "line 2 .* first line has nothing"),
        ("1\n2\n", "expected a source, a target"),
        ("x,y,z\n1,2,3\n", "names no source and target"),
        ("from,src,to\n1,2,3\n", "more than one column could be the source"),
        (
            "My graph of May\nsource,target\n1,2\n",
            "line 2 .* begin any line above the table with #",
        ),
        ("source,target\nai,ml\n#ml,ai\n", "may be a comment, or begin with a node's name"),
        ("#ml,#ai\n#ai,#nlp\n", "may be a comment, or begin with a node's name"),
        ("source,target\n1,2\nsource,target\n2,3\n", "line 3 .* header again"),
        ("PK\x03\x04\0", "not text"),
        ("# Nodes: 9 Edges: 3\n1 2\n", "truncated: its header says 3 edges, but it has 1"),
    ],
)
def test_an_ambiguous_or_truncated_list_names_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"g.csv: .*{cause}"):
        read_graph(write(tmp_path / "g.csv", text))


@pytest.mark.parametrize(
    "row", ["Total;5", "3;\\N", "3;-", "?;4", "2;#NV", "#N/D;2", "%note;5", "1 2;0", "7;pp"]
)
def test_a_stray_among_numbers_is_refused(tmp_path, row):
    rows = 200 if "pp" in row else 2  # a word could be a name, unless it is rare
    (path := tmp_path / "g.csv").write_text("".join(f"{i};{i + 5}\n" for i in range(rows)) + row)
    with pytest.raises(ValueError, match=f"line {rows + 1} is"):
        read_graph(path, Reading())


def test_matrix_market_is_known_by_its_banner(tmp_path):
    banner = "%%MatrixMarket matrix coordinate pattern symmetric\n"
    (path := tmp_path / "g.mm").write_text(banner + "5 5 1\n2 1\n")
    found = files.read(path)
    assert (found.num_nodes, found.graph.pairs.tolist()) == (5, [[0, 1], [1, 0]])


def test_a_truncated_gzip_file(tmp_path):
    (tmp_path / "g.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 100)[:-9])
    with pytest.raises(ValueError, match="ended before"):
        read_graph(tmp_path / "g.csv.gz")
