"""Exported programs, `.pt2` files and PT2E graphs."""

import io
import json
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

import bitdial
from bitdial_golden.frontend import Cut, import_model
from bitdial_golden.graph.floating import predict
from support.random_graphs import Apply, relative_error

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.randn(8, 3, 6, 6, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.branch, self.drop, self.head = nn.Conv2d(4, 4, 1), nn.Dropout(), nn.Linear(36, 6)

    def forward(self, image):
        x = self.stem(image)
        x = nn.functional.max_pool2d((self.branch(x) + x).relu(), 2)
        return self.head(self.drop(x.view(x.size(0), -1)))


class Decoded(Net):
    def forward(self, image):
        y = super().forward(image)
        with torch.no_grad():
            y[:, :2] = y[:, :2] * torch.arange(2) + torch.tensor([1.0, 2.0])
        return {"boxes": y, "halves": y.chunk(2, 1)}


def refusal(source):
    with pytest.raises(bitdial.BitdialError) as caught:
        import_model(source)
    return str(caught.value)


def saved(program, path):
    torch.export.save(program, path)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt2"


@pytest.mark.parametrize("form", ["one", "fixed", "dynamic", "training", "decomposed"])
def test_a_program_and_its_file(path, form):
    module = Decoded().train(form == "training")
    shapes = [{0: Dim("batch")}] if form == "dynamic" else None
    program = export(module, (X[: 1 if form == "one" else 4],), dynamic_shapes=shapes)
    program = program.run_decompositions() if form == "decomposed" else program
    expected = tuple(y.detach().numpy() for y in torch.utils._pytree.tree_leaves(module.eval()(X)))
    for source in program, saved(program, path):
        graph = import_model(source)
        assert relative_error(predict(graph, X), expected) < 1e-5
        assert [conv.name for conv in graph.convs] == ["stem.0", "branch", "head"]
        assert graph.boundary.inputs[0].name == "image"


def test_dynamic_sizes_come_from_the_example_or_else_from_the_export(path):
    module = nn.Conv2d(3, 2, 3)
    saved(export(module, (X,), dynamic_shapes=[{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]), path)
    assert import_model(path).boundary.inputs[0].shape == (3, 6, 6)
    assert import_model(path, [np.zeros((1, 3, 9, 7))]).boundary.inputs[0].shape == (3, 9, 7)


def test_a_program_that_mixes_samples_or_keeps_state_is_refused(path):
    assert "others in its batch" in refusal(saved(export(Apply(lambda x: x - x[:1]), (X,)), path))
    module = Apply(lambda x, norm: x + norm.running_mean.add_(x.mean()).sum(), nn.BatchNorm1d(1))
    for program in export(module, (X[:1],)), export(module, (X[:1],)).run_decompositions():
        assert "keeps state" in refusal(saved(program, path))


def test_a_program_is_cut_at_modules_and_nodes(path):
    module = Net().eval()
    saved(export(Apply(lambda x, net: net(x).sort().values.nonzero(), module), (X[:1],)), path)
    message = refusal(path)
    assert "sort 'sort', nonzero 'nonzero': no such operator" in message and "--outputs %linear " in message
    graph = import_model(Cut(path, ["%linear", "parts.0.stem.1"]))
    with torch.no_grad():
        assert relative_error(predict(graph, X), (module(X).numpy(), module.stem[:2](X).numpy())) < 1e-5


def test_an_unknown_write_to_a_view_is_not_lost(path):
    def forward(x):
        y = x + 1
        y[:, :1].cumprod_(1)
        return y

    assert "cumprod" in refusal(saved(export(Apply(forward), (X[:1],)), path))


@pytest.mark.parametrize("backend", ["x86", "xnnpack", "xnnpack by tensor"])
def test_a_pt2e_graph_keeps_its_codes_and_scales(path, backend):
    if backend == "x86":
        quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    else:
        config = xnnpack.get_symmetric_quantization_config(is_per_channel=backend == "xnnpack")
        quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(export(Net().eval(), (X,)).module(), quantizer)
    prepared(X)
    assert "convert_pt2e" in refusal(prepared)
    graph = convert_pt2e(prepared)
    scales = {node.args[1] for node in graph.graph.nodes if "per_tensor" in str(node.target)}
    codes = [each for each in graph.buffers() if each.dtype == torch.int8 and each.ndim > 1]
    for source in graph, saved(export(graph, (X,)).run_decompositions(), path):
        model = bitdial.quantize(source)
        assert relative_error(model.golden(X[:3]), graph(X).detach().numpy()[:3]) < 0.01
        np.testing.assert_array_equal(model.convs[0].weights, codes[0].permute(0, 2, 3, 1))
        assert sorted(model.convs[-1].weights.flat) == sorted(codes[-1].flatten())
        assert all(model.tensors[conv.source].scale in scales for conv in model.convs)


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    program = export(Net().eval(), (X,), dynamic_shapes=[{0: Dim("batch")}])
    with zipfile.ZipFile(saved(program, tmp_path_factory.mktemp("programs") / "model.pt2")) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def rewritten(path, members, graph=None, weights=None):
    """Writes an archive, after passing its two descriptions to any functions that change them."""
    members = dict(members)
    for name, change in ("models/model.json", graph), ("data/weights/model_weights_config.json", weights):
        if change:
            change(description := json.loads(members[name]))
            members[name] = json.dumps(description)
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in members.items():
            archive.writestr(f"model/{name}", contents)
    return path


def test_a_file_that_would_execute_code_is_refused(path, members):
    marker, trap = path.with_name("marker"), io.BytesIO()
    torch.save(Trap(marker), trap)
    text = f"open({str(marker)!r}, 'w')"

    def first_node(description):
        return description["graph_module"]["graph"]["nodes"][0]

    def batch_size(description):
        return description["graph_module"]["graph"]["tensor_values"]["image"]["sizes"][0]["as_expr"]

    pickled = {"use_pickle": True, "path_name": "trap"}
    for extra, changes in [
        ({"data/sample_inputs/model.pt": trap.getvalue()}, {}),
        ({"data/weights/model.pt": trap.getvalue()}, {}),
        (
            {"data/weights/trap": trap.getvalue()},
            {"weights": lambda d: d["config"]["head.bias"].update(pickled)},
        ),
        ({"data/aotinductor/model/model.so": b""}, {}),
        ({}, {"graph": lambda d: d.update(guards_code=[text])}),
        ({}, {"graph": lambda d: batch_size(d).update(expr_str=text)}),
        ({}, {"graph": lambda d: first_node(d).update(target="torch.save")}),
    ]:
        assert "would execute code" in refusal(rewritten(path, members | extra, **changes))
    writing = {"target": "torch.ops.aten.from_file.default"}
    writing["inputs"] = [
        {"name": name, "arg": value}
        for name, value in [
            ("filename", {"as_string": str(marker)}),
            ("shared", {"as_bool": True}),
            ("size", {"as_int": 1}),
        ]
    ]
    assert "no such operator" in refusal(rewritten(path, members, lambda d: first_node(d).update(writing)))
    assert not marker.exists()


def test_weights_that_are_a_checkpoint_as_older_releases_saved_them(path, members):
    torch.save(Net().state_dict(), weights := io.BytesIO())
    older = {name: each for name, each in members.items() if not name.startswith("data/weights")}
    graph = import_model(rewritten(path, older | {"data/weights/model.pt": weights.getvalue()}))
    assert relative_error(predict(graph, X), Net().eval()(X).detach().numpy()) < 1e-5


def test_limits_and_truncation(path, members):
    def enlarge(description):
        description["config"]["head.bias"]["tensor_meta"]["sizes"] = [{"as_int": 1 << 40}]

    assert "weights, and the limit is" in refusal(rewritten(path, members, weights=enlarge))
    path.write_bytes(rewritten(path, members).read_bytes()[:-100])
    assert "damaged" in refusal(path)
