import xml.etree.ElementTree as ET

import numpy as np
import pytest

import autodiff as ad
from tests.probes import python

SVG = "{http://www.w3.org/2000/svg}"


def boxes(picture, kind="node"):
    groups = [g for g in ET.fromstring(picture).iter(f"{SVG}g") if kind in g.get("class").split()]
    return [[text.text for text in group.iter(f"{SVG}text")] for group in groups]


def test_a_picture_shows_ops_shapes_and_which_pass_they_belong_to():
    picture = ad.trace(lambda x: ad.sin(ad.exp(x)), ad.TensorSpec(("batch", 3), "float32")).gradient()._repr_svg_()
    assert boxes(picture, "forward") == [["Exp", "float32[batch, 3]"]]
    assert ["Cos", "float32[batch, 3]"] in boxes(picture, "backward")


def test_a_tape_draws_both_passes():
    w = ad.Variable(np.ones(3), name="w")
    with ad.GradientTape() as tape:
        y = ad.sin(w * 2).sum()
    tape.gradient(y, w)
    assert [box[:-1] for box in boxes(tape._repr_svg_(), "forward")] == [
        ["Mul", "with 2.0"],
        ["Sin"],
        ["Sum", "axes=(0,)"],
    ]
    assert boxes(tape._repr_svg_(), "backward")
    assert boxes(ad.GradientTape()._repr_svg_()) == []


@pytest.mark.parametrize("name", ["<script>alert(1)</script>", '"]; a -> b [x="', r"\N \G \\ &amp; ]]>", "naïve 重み"])
def test_users_names_stay_text(name):
    picture = ad.trace(ad.sin, ad.TensorSpec((), name=name))._repr_svg_()
    assert [name, "float64[]"] in [[text.replace("\xa0", " ") for text in box] for box in boxes(picture)]


def test_ten_thousand_repeated_nodes_fold_into_a_few_boxes():
    def rollout(x):
        for _ in range(2500):
            x = ad.sin(x) * ad.exp(x) + x
        return x

    picture = ad.trace(rollout, np.ones(2))._repr_svg_()
    assert len(boxes(picture)) == 6
    assert boxes(picture, "cluster") == [["repeated 2,500 times"]]


def test_a_long_graph_with_no_repeats_is_shown_in_blocks():
    def wander(x):
        for index in np.random.default_rng(0).integers(4, size=2000):
            x = (ad.sin, ad.cos, ad.tanh, ad.exp)[index](x)
        return x

    blocks = boxes(ad.trace(wander, np.ones(2))._repr_svg_(), "forward")
    assert len(blocks) <= 20
    assert sum(int(block[0].split()[0]) for block in blocks) == 2000


def test_without_pygraphviz_only_drawing_fails_and_says_what_to_install():
    script = """
        import sys
        sys.modules["pygraphviz"] = None
        import autodiff as ad

        graph = ad.trace(ad.sin, 1.0)
        print(graph.gradient())
        graph.to_svg()
    """
    result = python(script, check=False)
    assert "Cos" in result.stdout
    assert "ImportError: drawing a graph needs pygraphviz. Run `pip install pygraphviz`" in result.stderr
