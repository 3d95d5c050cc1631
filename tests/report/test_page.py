"""The HTML report: its data, and then its behaviour in headless Chromium."""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest

import circlefuse
from circlefuse.api.settings import all_rules
from circlefuse.authoring import Match, rule
from circlefuse.formats.subgraphs import called_by
from circlefuse.ir.sealed import assign
from circlefuse.ops import Abs, Add, Conv2D, Mul, Tanh
from circlefuse.report.page import Run, render_page
from circlefuse.testing import model_of, randn, tensor

TESTDATA = Path(__file__).parents[2] / "testdata"
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = '</script><script>window.hacked=1</script>"><img src=x onerror="window.hacked=1"><!--<script>$style&lt;'
UNPRINTABLE = "\udcff\udcfe \0 \u202e"  # two bytes that are not UTF-8, a nul, and a change of direction
in_browser = pytest.mark.needs("playwright", "chromium")


def data_of(result):
    return json.loads(re.search(r'id="data" type="application/json">(.*?)</script>', result.html())[1])


def fused(model, **options):
    return circlefuse.optimize(
        TESTDATA / f"{model}.tflite" if isinstance(model, str) else model, **{"verify": False} | options
    )


def conv_norm_blocks(count):
    x = tensor(1, 2, 2, 4)
    for _ in range(count):
        x = Tanh(Add(Mul(Conv2D(x, randn(4, 1, 1, 4), randn(4)), randn(4)), randn(4)))
    return model_of(x)


def assert_every_op_is_accounted_for(result):
    data = data_of(result)
    nodes = data["nodes"]
    sides = [
        [n for g in data[side] for n in nodes[g["first"] : g["end"]] if "index" in n] for side in ("before", "after")
    ]
    assert [len(ops) for ops in sides] == [len(list(model.compute_ops())) for model in (result.source, result.model)]
    assert all(op["links"] or (op["state"] == "removed" and op["rules"]) for op in sides[0])
    assert all(op["links"] or op["rules"] for op in sides[1])


@pytest.mark.parametrize("path", sorted(TESTDATA.glob("*.tflite")), ids=lambda path: path.stem)
def test_every_op_is_drawn_and_accounted_for(path):
    assert_every_op_is_accounted_for(fused(path))


def test_every_shared_model_has_a_page(shared_models):
    for path in sorted(path for path in shared_models.rglob("*") if path.suffix in (".tflite", ".circle")):
        assert_every_op_is_accounted_for(fused(path))


def test_origins_from_an_earlier_run_do_not_blur_the_links():
    first = fused("convnet", max_rewrites=1, embed_origin=True)
    data = data_of(fused(circlefuse.to_bytes(first.model), max_rewrites=1))
    nodes = data["nodes"]
    (changed,) = [node for node in nodes[data["after"][0]["first"] :] if node["state"] == "changed"]
    assert len(changed["rules"]) == 1
    assert [nodes[id]["kind"].split()[0] for id in changed["links"]][:2] == ["MUL", "ADD"]


def test_an_unverified_run_is_not_called_verified():
    assert ">Verified<" in fused("convnet", verify=True).html()
    assert ">Verified<" not in fused("convnet").html()


def test_the_command_writes_the_page_and_the_node_data(cli, tmp_path):
    options = "--report", "report.html", "--node-data", "origins.json", "--no-verify"
    cli("optimize", TESTDATA / "convnet.tflite", "-o", "out.tflite", *options)
    assert "<h1>convnet.tflite</h1>" in (tmp_path / "report.html").read_text("utf-8")
    results = json.loads((tmp_path / "origins.json").read_text())["main"]["results"]
    assert len(results) == len(circlefuse.load(tmp_path / "out.tflite").graphs[0])


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a result's page. It must raise no error, break no policy and fetch nothing."""
    page, faults, path = browser.new_page(viewport={"width": 1400, "height": 800}), [], tmp_path / "report.html"
    page.set_default_timeout(20_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))

    def open_page(result):
        path.write_text(result if isinstance(result, str) else result.html(), "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not faults


def kinds(page, selector):
    return [text.split()[0] for text in page.locator(f"{selector} text:first-of-type").all_text_contents()]


def is_in_view(page, side):
    frame = page.locator(f"#{side} .view").bounding_box()
    boxes = [node.bounding_box() for node in page.locator(f"#{side} .node.lit").all()]
    return boxes and all(frame["y"] <= box["y"] <= frame["y"] + frame["height"] - box["height"] for box in boxes)


@in_browser
def test_choosing_an_op_lights_up_its_sources_and_the_reverse(show):
    page = show(fused("resnet"))
    page.locator("#after .node.changed").nth(1).click()
    assert kinds(page, "#before .node.lit") == ["CONV_2D", "CONV_2D", "ADD"]
    assert "fuse_parallel_convs" in page.inner_text("#details")
    made = page.get_attribute("#after .chosen", "id")

    page.locator("#before .node.lit").last.click()
    assert [node.get_attribute("id") for node in page.locator("#after .node.lit").all()] == [made]
    page.keyboard.press("Escape")
    assert page.locator(".node.lit").count() == 0


@in_browser
def test_the_keyboard_is_enough(show):
    page = show(fused("convnet"))
    page.focus("#before .view")
    for key in ("ArrowDown", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert kinds(page, "#before .chosen") == ["MUL"]
    page.keyboard.press("Enter")
    assert kinds(page, "#before .node.lit") == ["MUL", "ADD", "CONV_2D"]
    assert page.get_attribute("#after .view:focus", "aria-activedescendant") == page.get_attribute(".chosen", "id")
    first = page.inner_text("#details h3")
    page.keyboard.press("n")
    assert page.inner_text("#details h3") != first
    page.keyboard.press("p")
    assert page.inner_text("#details h3") == first
    page.keyboard.type("/mean")
    assert (kinds(page, ".chosen"), page.inner_text("#found")) == (["MEAN"], "1 of 2")


@in_browser
def test_at_a_thousand_ops_both_sides_are_brought_into_view(show):
    page = show(fused(conv_norm_blocks(250)))
    assert page.locator("#before .node:not(.port)").count() == 1000
    page.click("#previous")
    assert kinds(page, "#before .node.lit") == ["CONV_2D", "MUL", "ADD"]
    assert is_in_view(page, "before")
    assert is_in_view(page, "after")
    page.locator("#before .node").nth(501).click()
    assert is_in_view(page, "after")


@in_browser
def test_every_subgraph_can_be_shown_and_the_other_side_follows(show):
    page = show(fused("stateful"))
    for index in range(5):
        page.select_option("#before select", index=index)
        assert page.input_value("#after select").startswith(f"{index}:")
    assert "MUL" in kinds(page, "#before .node")
    assert "MUL" not in kinds(page, "#after .node")


@in_browser
def test_a_declined_rewrite_leads_to_its_op(show):
    page = show(fused("convnet_int8"))
    assert "--requantize" in page.text_content("#declined")
    page.locator("#declined details").first.evaluate("details => details.open = true")
    link = page.locator("#declined button").first
    link.click()
    assert page.inner_text("#details p") == link.inner_text()
    assert page.locator("#after .chosen circle").count() == 1


@in_browser
def test_names_stay_text(show):
    model = circlefuse.load(TESTDATA / "convnet_int8.tflite")._copy()
    graph = model.graphs[0]
    assign(graph, name=MARKUP)
    for op in graph.nodes():
        op.outputs[0]._wire["name"] = MARKUP + UNPRINTABLE
    result = fused(circlefuse.to_bytes(model))
    run = Run(result.source, result.model, result.journal, result.report())
    page = show(render_page(run, f"</title>{MARKUP}", called_by))
    page.locator("#after .node.kept").first.click()
    for place in ("#details", "#declined", "#before svg"):
        assert MARKUP + r"\udcff\udcfe \x00 \u202e" in page.text_content(place)
    assert MARKUP[-30:] in page.text_content("#after select")
    assert page.title().startswith(f"</title>{MARKUP}")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert page.evaluate("window.hacked") is None


def chosen_label(page):
    return page.inner_text("#details h3")


@in_browser
def test_find_takes_indices_constants_and_declined_rules(show):
    result = fused("convnet_int8")
    page = show(result)
    page.fill("#search", "#2")
    assert chosen_label(page).startswith("#2 ")
    weights = next(op for op in result.source.ops() if isinstance(op, Conv2D)).input_tensors[1].name
    page.fill("#search", weights)
    assert weights in page.inner_text("#details")
    declined = result.journal.declined[0].rule
    page.fill("#search", declined)
    assert declined in page.inner_text("#details")
    page.keyboard.press("Escape")
    label = chosen_label(page)
    page.press("#search", "Enter")
    assert (chosen_label(page), page.locator(".node.found").count()) == (label, 0)


@in_browser
def test_a_loop_leads_to_its_body_and_long_names_differ_in_the_menu(show):
    model = circlefuse.load(TESTDATA / "stateful.tflite")._copy()
    for index, graph in enumerate(model.graphs):
        assign(graph, name="a/very/long/path/" * 8 + f"part{index}")
    page = show(fused(circlefuse.to_bytes(model)))
    assert all(f"part{i} " in text for i, text in enumerate(page.locator("#after option").all_inner_texts()))
    page.fill("#search", "while")
    while not chosen_label(page).endswith("WHILE"):
        page.press("#search", "Enter")
    body = page.locator("#details button", has_text="body")
    index = body.get_attribute("data-graph")
    body.click()
    assert page.input_value("#before select").startswith(f"{index}:")


@in_browser
def test_stepping_counts_changes_and_zoom_keeps_the_chosen_op(show):
    page = show(fused(conv_norm_blocks(250)))
    assert page.inner_text("#place") == "250 changes"
    page.click("#previous")
    page.click("#previous")
    assert page.inner_text("#place") == "249 of 250"
    for button in ("#larger", "#larger", "#smaller", "#fit"):
        page.click(button)
        assert is_in_view(page, "after")


@in_browser
def test_a_wide_graph_opens_legibly_and_a_drag_chooses_nothing(show):
    x = tensor(1, 4)
    page = show(fused(model_of([Tanh(Mul(x, randn(4))) for _ in range(40)])))
    assert page.locator("#before .node text").first.bounding_box()["height"] >= 10
    node = page.locator("#before .node.kept").nth(20)
    node.hover()
    box = node.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2 - 40, box["y"] + box["height"] / 2, steps=4)
    page.mouse.up()
    assert page.locator(".chosen").count() == 0
    node.click()
    assert page.locator(".chosen").count() == 1


@in_browser
def test_the_details_open_at_their_top_and_give_the_formula(show):
    page = show(fused("resnet"))
    page.set_viewport_size({"width": 1400, "height": 420})
    page.click("#next")
    assert page.evaluate("document.querySelector('aside').scrollTop = 60; document.querySelector('aside').scrollTop")
    page.click("#next")
    assert page.evaluate("document.querySelector('aside').scrollTop") == 0
    name = page.locator("#details code").first.inner_text()
    [formula] = [rule.formula for rule in all_rules(()).rules if rule.name == name]
    assert formula in page.text_content("#details")
    assert formula in page.text_content("#applied")


@in_browser
def test_a_profile_colours_ops_and_gives_the_time(show):
    result = fused(model_of(Tanh(Add(Conv2D(tensor(1, 2, 2, 4), randn(4, 1, 1, 4), randn(4)), randn(4)))))
    sides = ((0.002, [0.5, 0.25, 0.25]), (0.001, [0.9, 0.1]))
    models = [
        {"total": total, "ops": [{"subgraph": 0, "index": i, "share": share} for i, share in enumerate(shares)]}
        for total, shares in sides
    ]
    page = show(result.html({"unit": "seconds", "models": models}))
    assert "2 → 1" in page.inner_text("#headline")
    assert page.locator("#after .timed .tags").all_text_contents() == ["90.0%", "10.0%"]
    fills = page.locator("#after .timed rect").evaluate_all("all => all.map(rect => getComputedStyle(rect).fill)")
    assert fills[0] != fills[1]
    with pytest.raises(circlefuse.UsageError, match="two models"):
        result.html({"unit": "seconds", "models": models[:1]})


def test_the_headline_gives_the_arena():
    result = fused("convnet_int8", target="tflm")
    assert f"{result.memory.before:,} → {result.memory.after:,}" in result.html()


@in_browser
@pytest.mark.needs("cc")
def test_fallbacks_are_named_and_marked(show, library):
    source = model_of(Add(Tanh(Mul(Conv2D(tensor(1, 2, 2, 4), randn(4, 1, 1, 4), randn(4)), randn(4))), randn(4)))
    page = show(fused(source, verify=True, runtimes=[circlefuse.Delegate(library, {"ops": "ADD"})]))
    assert kinds(page, "#before .node.fallback") == ["CONV_2D", "MUL", "TANH"]
    assert kinds(page, "#after .node.fallback") == ["CONV_2D", "TANH"]
    page.locator("section", has_text="On libtest.so").last.locator("button").last.click()
    assert "On the CPU" in page.text_content("#details")


@rule
def scaled_abs_as_abs(op: Mul, m: Match):
    return Abs(m.absorb(op.inputs[0], Abs).x)


@rule
def lose_abs(op: Abs, m: Match):
    return op.x


@in_browser
@pytest.mark.parametrize(("wrong", "side", "kind"), [(scaled_abs_as_abs, "after", "ABS"), (lose_abs, "before", "ABS")])
def test_after_a_mismatch_the_page_opens_on_the_wrong_rewrite(show, wrong, side, kind):
    source = model_of(Mul(Abs(Conv2D(tensor(1, 2, 2, 4), randn(4, 1, 1, 4), randn(4))), randn(4)))
    with pytest.raises(circlefuse.VerificationError) as raised:
        fused(source, rules=[wrong], verify=True)
    page = show(raised.value.html())
    assert f"--skip {wrong.name}" in page.inner_text("[role=alert]")
    assert "Mismatch" in page.inner_text("#headline")
    assert kinds(page, f"#{side} .chosen") == [kind]


def test_after_a_mismatch_the_command_replaces_the_page_and_writes_no_model(cli, tmp_path):
    source = "from circlefuse.authoring import *\nfrom circlefuse.ops import *\n" + inspect.getsource(lose_abs.function)
    (tmp_path / "wrong.py").write_text(source)
    (tmp_path / "report.html").write_text("of an earlier run")
    circlefuse.save(model_of(Tanh(Abs(tensor(1, 4)))), tmp_path / "in.tflite")
    cli("optimize", "in.tflite", "-o", "out.tflite", "--rules", "wrong.py", "--report", "report.html", status=1)
    assert "--skip lose_abs" in (tmp_path / "report.html").read_text("utf-8")
    assert not (tmp_path / "out.tflite").exists()


def test_the_command_profiles_both_models_for_the_page(cli, tmp_path):
    command = "optimize", TESTDATA / "convnet.tflite", "-o", "out.tflite", "--no-verify", "--profile"
    assert "--report FILE.html" in cli(*command, status=2).stderr
    cli(*command, "--report", "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Time, ms" in page
    assert '"share":' in page


def test_a_model_that_cannot_be_profiled_is_written_with_a_note(cli, tmp_path):
    (tmp_path / "t.py").write_text("from circlefuse.targets import Profile\nTARGET = Profile('t', (), lambda op: 1)")
    options = "--target", "t.py", "--no-verify", "--report", "r.html", "--profile"
    shown = cli("optimize", TESTDATA / "convnet.tflite", "-o", "out.tflite", *options).stdout
    assert "The page shows no times: there is no way to measure on 't'" in shown
    assert "The page shows no times" in (tmp_path / "r.html").read_text("utf-8")
    assert (tmp_path / "out.tflite").exists()
