import gzip
import io

import numpy as np
import pandas as pd
import pytest

from graphfuse._tools.cli.bench import read_graph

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


def test_one_edge(tmp_path):
    path = write(tmp_path / "g.csv", "source,target,weight,note\n1,2,3,a")
    assert read_graph(path)[1].tolist() == [3]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (table("{},{}", "user,item"), "reading user as the source and item as the target"),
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
        ("", "no edges"),
        ("# only this\n,,\n", "no edges"),
        ("source,target\n", "no edges"),
        ("1,2\n\n3", "line 3 is '3': expected 2 columns, not 1"),
        ("1,2\n3,", "line 2 is '3,': a node id must be a whole number, not ''"),
        ("1,2\n3,4,5\n", "line 2 .* expected 2 columns, not 3"),
        ("1,2,1\n3,4,\n", "line 2 .* a weight must be a number"),
        ("1;2;0,5\n", "line 1 .* such as 2.5, not '0,5'"),
        ("1,2,nan\n", "NaN"),
        ("n/a,2\n3,4\n", "line 1 .* whole number, not 'n/a'"),
        ("1,2\n#N/A,3\n", "line 2 .* not '#N/A'"),
        ("1,2\n#REF!,3\n", "line 2 .* not '#REF!'"),
        ('source,target,note\n1,2,"a\n2,3,b\n', "line 2 .* never closed"),
        ("source,target,\n1,2,5\n", "line 2 .* first line has nothing"),
        ("id,source,weight\n1,2,3\n", "must name the columns source and target"),
        ("1,2.5\n", "whole number, not '2.5'"),
        ("1,234\t5\n", "whole number, not '1,234'"),
        ("ann,bob\nbob,eve\n", "line 2 .* whole number, not 'bob'"),
        ("1,1.23457E+11\n", "lost its last digits"),
        ("1,2,3,4\n", "need a header"),
        ("1,2,,4\n5,6,7,8\n", "need a header"),
        ("1,2,\n3,4,0.5\n", "line 2 .* first line has nothing"),
        (",0,1\n0,5,6\n", "line 2 .* first line has nothing"),
        ("1\n2\n", "expected a source, a target"),
        ("a,b,c\n1,2,3\n", "must name the columns source and target"),
        ("from,src,to\n1,2,3\n", "more than one column could be the source"),
        ("My graph of May\nsource,target\n1,2\n", "line 1 .* begin any line above it with #"),
        ("# Nodes: 9 Edges: 3\n1 2\n", "truncated: its header says 3 edges, but it has 1"),
    ],
)
def test_an_ambiguous_or_truncated_list_names_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"g.csv: .*{cause}"):
        read_graph(write(tmp_path / "g.csv", text))


def test_a_truncated_gzip_file(tmp_path):
    (tmp_path / "g.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 100)[:-9])
    with pytest.raises(ValueError, match="ended before"):
        read_graph(tmp_path / "g.csv.gz")
