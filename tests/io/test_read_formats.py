import gc
import random

import networkx as nx
import pytest

import kpnn2_pyg as kp


def pairs(edges):
    return set(zip(edges.source, edges.target, strict=True))


def labels(edges):
    return edges.attrs.get("labels", {})


@pytest.mark.parametrize(
    ("text", "edges", "shown"),
    [
        ("S\tna\tNA\tb\t\t\r\nEmpty\tna\r\nNo genes\t\t\r\n\r\n", {("NA", "S"), ("b", "S")}, {}),
        ("Growth\tR-HSA-1\ta\ta\n", {("a", "R-HSA-1")}, {"R-HSA-1": "Growth"}),
        ('GO:1\t"Growth, fast"\ta\n', {("a", "GO:1")}, {"GO:1": "Growth, fast"}),
        (
            "Growth%WikiPathways_1%WP3%Homo sapiens\thttp://x\t1\n",
            {("1", "WP3")},
            {"WP3": "Growth"},
        ),
        ("S\t\ta,1.0\tb,0.5\n", {("a", "S"), ("b", "S")}, {}),
        ("MYC\tna\tMYC\n", {("MYC", "MYC (set)")}, {"MYC (set)": "MYC"}),
        ("S\tna\tSome Pathway\ta\nT\tna\tSome Pathway\tb\n", {("a", "S"), ("b", "T")}, {}),
        ("S\tna\ta\tb\nT\tna\ta\n", {("a", "S"), ("b", "S"), ("a", "T")}, {}),
    ],
)
def test_gmt(write, text, edges, shown):
    found = kp.read_gmt(write("sets.gmt", text))
    assert (pairs(found), len(found), labels(found)) == (edges, len(edges), shown)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("S,na,a,b\n", "line 1: .* no tab"),
        ("S\tna\ta\nT na b\n", "line 2: .* no tab"),
        ("S\tna\ta\nS\tna\tb\n", "line 2: Line 1 has another set"),
        ("S\ta\tb\nT\tb\ta\n", "`first_member=1`"),
        ("".join(f"S{i}\tna\tKEGG\tg{i}\n" for i in range(10)), "`first_member=3`"),
        ("S\tna\n", "no edges"),
        ("T cells\tCD3D\tCD3E\nB cells\tCD19\tMS4A1\n", "`first_member=1`"),
    ],
)
def test_faulty_gmt(write, text, message):
    with pytest.raises(kp.ReadError, match=message):
        kp.read_gmt(write("sets.gmt", text))


def test_gmt_without_descriptions(write):
    assert len(kp.read_gmt(write("sets.gmt", "S\ta\tb\nT\tb\ta\n"), first_member=1)) == 4


def test_sif_follows_cytoscapes_rules(write):
    spaces = kp.read_sif(write("n.sif", "a  pd b c\nlone\na pd b\na pp b\n"))
    assert spaces.to_numpy().tolist() == [["a", "b", "pd; pp"], ["a", "c", "pd"]]
    tabs = write("n.sif", "my gene\tpp\tb\nb\t-1\tc\n")
    assert kp.read_sif(tabs).sign.tolist() == [0, -1]
    both = {("my gene", "b"), ("b", "my gene"), ("b", "c")}
    assert pairs(kp.read_sif(tabs, undirected=["pp"])) == both
    with pytest.raises(kp.ReadError, match="no interaction 'PP'"):
        kp.read_sif(tabs, undirected=["PP"])
    with pytest.raises(kp.ReadError, match="line 2"):
        kp.read_sif(write("n.sif", "a pd b\na b\n"))
    assert len(kp.read_sif(write("n.sif", "source_id\ttype\ttarget_id\na\tpd\tb\n"))) == 1
    with pytest.raises(kp.ReadError, match="read_edgelist"):
        kp.read_sif(write("n.sif", "source\ttarget\tinteraction\na\tb\tpd\n"))
    with pytest.raises(kp.PriorError, match="lines 1, 2: .*opposite"):
        kp.read_sif(write("n.sif", "a 1 b\na -1 b\n"))


def test_reactome(write):
    relations = write("r.txt", "R-HSA-1\tR-HSA-2\nR-MMU-1\tR-MMU-2\n")
    row = "{}\t{}\thttps://reactome.org\tLeaf\t{}\tspecies\n".format
    rows = [("P1", "R-HSA-2", "TAS"), ("P1", "R-HSA-2", "IEA"), ("Q1", "R-MMU-2", "IEA")]
    mapping = write("m.txt", "".join(row(*cells) for cells in rows))
    names = write("n.txt", "R-HSA-1\tTop\tHomo sapiens\n")
    edges = kp.read_reactome(relations, mapping, names)
    assert edges.to_numpy().tolist() == [["P1", "R-HSA-2"], ["R-HSA-2", "R-HSA-1"]]
    assert labels(edges) == {"R-HSA-1": "Top", "R-HSA-2": "Leaf"}
    for species in ("Mus musculus", "mmu", "mouse"):
        assert ("Q1", "R-MMU-2") in pairs(kp.read_reactome(relations, mapping, species=species))
    with pytest.raises(kp.ReadError, match="'HSA', 'MMU'"):
        kp.read_reactome(relations, species="Bos taurus")
    assert pairs(kp.read_reactome(mapping)) == {("P1", "R-HSA-2")}
    with pytest.raises(kp.ReadError, match="several species"):
        kp.read_edgelist(mapping, 0, 1)
    with pytest.raises(kp.ReadError, match="in the order"):
        kp.read_reactome(mapping, relations)
    with pytest.raises(kp.ReadError, match="not to reactions"):
        kp.read_reactome(relations, write("m.txt", row("P1", "R-HSA-9", "TAS")))


OBO = """format-version: 1.2
default-namespace: biological_process
[Term]
id: GO:1
name: top\\, level
alt_id: GO:11

[Term]
id: GO:2
name: middle
is_a: GO:11 {source="x"} ! top
relationship: part_of GO:1 ! top
relationship: has_part GO:3

[Term]
id: GO:3
name: part
namespace: cellular_component
relationship: regulates GO:1

[Term]
id: GO:4
is_obsolete: true
replaced_by: GO:2

[Term]
id: GO:5
is_obsolete: true
is_a: GO:1

[Typedef]
id: part_of
is_a: overlaps
"""


def test_obo(write):
    path = write("go.obo", OBO)
    edges = kp.read_obo(path)
    assert edges.to_numpy().tolist() == [["GO:2", "GO:1", "is_a; part_of"]]
    assert labels(edges) == {"GO:1": "top, level", "GO:2": "middle"}
    assert pairs(kp.read_obo(path, relations=["has_part"])) == {("GO:3", "GO:2")}
    within = kp.read_obo(path, relations=["is_a", "regulates"], namespace="biological_process")
    assert pairs(within) == {("GO:2", "GO:1")}
    with pytest.raises(kp.ReadError, match="no relation 'isa'"):
        kp.read_obo(path, relations=["isa"])
    with pytest.raises(kp.ReadError, match="not an OBO"):
        kp.read_obo(write("go.obo", "<rdf/>"))
    with pytest.raises(kp.ReadError, match="number 2 has no id"):
        kp.read_obo(write("go.obo", "[Term]\nid: A\n[Term]\nname: b\n[Term]\nid: C\n"))


def annotation(gene, qualifier, term, evidence="IDA"):
    cells = ["DB", f"id-{gene}", gene, qualifier, term, "REF:1", evidence, "", "P", '5" end']
    return "\t".join([*cells, "", "protein", "taxon:1", "20200101", "DB", "", ""]) + "\n"


def test_gaf(write):
    rows = [
        ("NA", "involved_in", "GO:4"),
        ("NA", "involved_in", "GO:2", "IEA"),
        ("b", "NOT|involved_in", "GO:2"),
        ("b", "NOT", "GO:1"),
        ("c", "", "GO:11", "IEA"),
    ]
    text = "!gaf-version: 2.2\n" + "".join(annotation(*row) for row in rows)
    path, ontology = write("a.gaf", text), write("go.obo", OBO)
    assert pairs(kp.read_gaf(path)) == {("NA", "GO:4"), ("NA", "GO:2"), ("c", "GO:11")}
    edges = kp.read_gaf(path, ontology)
    assert pairs(edges) == {("NA", "GO:2"), ("c", "GO:1"), ("GO:2", "GO:1")}
    assert edges.evidence[0] == "IDA; IEA"
    by_id = kp.read_gaf(path, genes="id", exclude_evidence=["IEA"])
    assert (pairs(by_id), labels(by_id)) == ({("id-NA", "GO:4")}, {"id-NA": "NA"})

    strays = write("b.gaf", annotation("a", "", "GO:5") + annotation("a", "", "GO:9"))
    with pytest.warns(UserWarning, match="'GO:9'.* obsolete terms 'GO:5'"):
        assert pairs(kp.read_gaf(strays, ontology)) == {("a", "GO:9")}
    with pytest.raises(kp.ReadError, match="line 7"):
        kp.read_gaf(write("a.gaf", text + "DB\tid\tcut"))


def test_a_set_without_members_leaves_no_label(write):
    edges = kp.read_gmt(
        write("s.gmt", "A\tEmpty one\nB\tFirst\tx\ty\nB\tFirst\ty\tx\nC\tLast\tx\n")
    )
    assert edges.to_numpy().tolist() == [["x", "B"], ["y", "B"], ["x", "C"]]
    edges = kp.read_gmt(write("s.gmt", "R-HSA-1\tEmpty one\nR-HSA-2\tFirst\tx\n"))
    assert (edges.to_numpy().tolist(), labels(edges)) == ([["x", "R-HSA-2"]], {"R-HSA-2": "First"})


def test_graphml(tmp_path, write):
    path = tmp_path / "g.graphml"
    graph = nx.DiGraph([("NA", "007", {"weight": 0.5}), ("007", "c")])
    graph.graph["edge_default"] = {"weight": 2.0}
    graph.nodes["c"]["label"] = "Third"
    nx.write_graphml(graph, path)
    edges = kp.read_graphml(path)
    assert edges.to_numpy().tolist() == [["NA", "007", 0.5], ["007", "c", 2.0]]
    assert labels(edges) == {"c": "Third"}

    numbered = nx.Graph([("n0", "n1")])
    nx.set_node_attributes(numbered, {"n0": "TP53", "n1": "MDM2"}, "name")
    nx.write_graphml(numbered, path)
    with pytest.raises(kp.ReadError, match="`undirected=True`"):
        kp.read_graphml(path)
    assert pairs(kp.read_graphml(path, undirected=True)) == {("TP53", "MDM2"), ("MDM2", "TP53")}
    assert ("n0", "n1") in pairs(kp.read_graphml(path, undirected=True, names="id"))
    with pytest.raises(kp.ReadError, match="as GraphML"):
        kp.read_graphml(write("g.graphml", "<graphml><graph>"))
    assert gc.isenabled()


@pytest.mark.parametrize("seed", range(3))
def test_graphml_equals_networkx(tmp_path, seed):
    graph, draw = nx.gnm_random_graph(12, 30, seed, directed=True), random.Random(seed).random
    for _, _, data in graph.edges(data=True):
        values = {"weight": draw(), "n": int(9 * draw()), "sure": draw() < 0.5, "why": "a & b"}
        data.update(item for item in values.items() if seed == 0 or draw() < 0.7)
    nx.write_graphml(graph, path := tmp_path / "g.graphml")
    expected = nx.to_pandas_edgelist(nx.read_graphml(path))
    found = kp.read_graphml(path)
    assert found.dtypes.to_dict() == expected.dtypes.to_dict()
    assert found.to_csv() == expected[found.columns].to_csv()


def graphml(body, keys=""):
    start = '<graphml xmlns="http://graphml.graphdrawing.org/xmlns" xmlns:y="urn:y">'
    return f'{start}{keys}<graph edgedefault="directed">{body}</graph></graphml>'


@pytest.mark.parametrize("accent", ["\N{COMBINING ACUTE ACCENT}", "&#769;"])
def test_graphml_composes_accents(write, accent):
    edge = f'<edge source="e{accent}" target="P"><data key="why">e{accent}</data></edge>'
    edges = kp.read_graphml(write("g.graphml", graphml(edge, '<key id="why" for="edge"/>')))
    assert edges.to_numpy().tolist() == [["é", "P", "é"]]


def test_graphml_with_nested_graphs_drawings_and_mixed_edges(write):
    keys = '<key id="d" for="node" yfiles.type="nodegraphics"/>'
    keys += '<key id="v" for="edge" attr.name="source"/><key id="v" for="node" attr.name="name"/>'
    text = graphml(
        '<node id="a"><data key="d"><y:ShapeNode><y:NodeLabel>A</y:NodeLabel></y:ShapeNode></data>'
        '</node><node id="G"><graph edgedefault="directed"><node id="b"><data key="v">B</data>'
        '</node><edge source="b" target="c"><data key="v">db</data></edge></graph></node>'
        '<edge source="a" target="b" directed="false"/>',
        keys,
    )
    with pytest.raises(kp.ReadError, match="`undirected=True`"):
        kp.read_graphml(write("g.graphml", text))
    edges = kp.read_graphml(write("g.graphml", text), undirected=True)
    assert edges.fillna("").to_numpy().tolist() == [
        ["b", "c", "db"],
        ["a", "b", ""],
        ["b", "a", ""],
    ]
    assert (labels(edges), edges.columns[2]) == ({"a": "A", "b": "B"}, "edge_source")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('<edge source="a"/>', "its source or target"),
        ("<hyperedge/>", "without hyperedges"),
        ("</graph><graph>", "one graph"),
        ('<edge source="a" target="b"><data key="k">1</data></edge>', "no key 'k'"),
        ('<node id="a"/>', "no edges"),
    ],
)
def test_faulty_graphml(write, body, message):
    with pytest.raises(kp.ReadError, match=message):
        kp.read_graphml(write("g.graphml", graphml(body)))


def test_text_far_into_a_file_is_composed_and_checked(tmp_path):
    rows = "".join(f"set{i}\t\N{GREEK SMALL LETTER BETA}\tg{i}\n" for i in range(1000)).encode()
    (path := tmp_path / "s.gmt").write_bytes(rows + "last\t\te\u0301\u00a0\n".encode())
    assert ("\u00e9", "last") in pairs(kp.read_gmt(path))
    path.write_bytes(rows + b"last\t\t\xe9\n")
    with pytest.raises(kp.ReadError, match="line 1001: This is not UTF-8"):
        kp.read_gmt(path)


def test_graphml_keeps_empty_text_apart_from_the_default(tmp_path):
    graph = nx.DiGraph([("a", "b", {"kind": ""}), ("b", "c")], edge_default={"kind": "binds"})
    nx.write_graphml(graph, tmp_path / "g.graphml")
    assert kp.read_graphml(tmp_path / "g.graphml").kind.tolist() == ["", "binds"]


def test_graphml_refuses_entities_that_expand_without_bound(write):
    entities = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(7))
    text = f'<!DOCTYPE graphml [<!ENTITY e0 "0123456789">{entities}]>'
    with pytest.raises(kp.ReadError, match="as GraphML.*amplification"):
        kp.read_graphml(write("g.graphml", text + graphml('<edge source="&e7;" target="b"/>')))
