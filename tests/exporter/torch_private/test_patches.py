"""Each patch, with what happens without it. A test fails if its patch stops working, or is no longer needed."""

import inspect
import logging
import sys
import threading
import types

import pytest
import sympy
import torch
from onnxscript import ir, opset18, optimizer
from onnxscript.rewriter._matcher import SimplePatternMatcher
from torch.export import Dim

from onnx_ops.exporter.capture.ledger import Ledger
from onnx_ops.exporter.torch_private import graphs, patches, symbols
from tests.helpers import T
from tools.measure import Program

aten = torch.ops.aten
X = torch.arange(6.0)


def captured(function, *inputs, dim=Dim.AUTO):
    shapes = (tuple({0: dim} if x.ndim else None for x in inputs),)
    return graphs.capture(Program(function), inputs, {}, shapes, strict=False)


def exported(function, *inputs, **options):
    return torch.onnx.export(Program(function).eval(), inputs, verbose=False, **options)


def targets_in(program):
    return {node.target for node in graphs.nodes(program)}


def optimized(text):
    model = ir.from_onnx_text(f'<ir_version: 9, opset_import: ["": 18]>\n{text}')
    optimizer.optimize(model)
    return model.graph


def on_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_every_patch_has_a_test():
    public = [name for name, x in vars(patches).items() if inspect.isfunction(x) and x.__module__ == patches.__name__]
    source = inspect.getsource(sys.modules[__name__])
    assert not [name for name in public if not name.startswith("_") and f"patches.{name}(" not in source]


def test_replaced_is_for_one_thread_and_holds_the_lock():
    owner = types.SimpleNamespace(f=lambda: 1)
    with patches.replaced(owner, "f", lambda original: original() + 1):
        assert (owner.f(), on_another_thread(lambda: owner.f())) == (2, 1)
        assert not on_another_thread(lambda: patches.LOCK.acquire(blocking=False))
    assert owner.f() == 1
    with pytest.raises(AttributeError), patches.replaced(owner, "renamed", print):
        pass


def test_with_code():
    def function():
        return 1

    with patches.with_code({function: (lambda: 2).__code__}):
        assert function() == 2
    assert function() == 1


def halved(x, by=2):
    return x / by


def test_redirected_reaches_every_name_of_a_function_on_one_thread():
    alias, elsewhere = halved, []
    with patches.redirected(halved, lambda x: -x):
        thread = threading.Thread(target=lambda: elsewhere.append(alias(6)))
        thread.start()
        thread.join()
        assert (alias(6), elsewhere) == (-6, [3])
    assert alias(6) == 3 and halved.__kwdefaults__ is None


def test_in_place_of_an_operator():
    with patches.in_place_of_an_operator(aten.hardswish, lambda x: x + 1):
        assert torch.equal(aten.hardswish(X), X + 1) and torch.equal(aten.hardswish.default(X), X + 1)
    assert aten.hardswish(X)[0] == 0


def test_interpreting_torchscript():
    shared, rows = torch.nn.Tanh(), X.view(3, 2)
    model = torch.nn.Sequential(shared, torch.jit.script(torch.nn.Sequential(torch.nn.Linear(2, 2))), shared)
    with pytest.raises((RuntimeError, AssertionError)):
        captured(model, rows)
    with patches.interpreting_torchscript():
        program = captured(model, rows)
    assert symbols.term_of(program.graph.output_node().args[0][0].meta["val"].shape[0]).free_symbols


def test_matching_in_linear_time():
    def nodes_matched():
        seen = []
        with patches.replaced(
            SimplePatternMatcher, "match", lambda match, *args, **kwargs: seen.append(1) or match(*args, **kwargs)
        ):
            graph = optimized("g (float[2] x) => (float[2] y) { a = Relu(x)  b = Relu(a)  y = Sin(b) }")
        assert [node.op_type for node in graph] == ["Relu", "Sin"]
        return len(seen)

    with patches.matching_in_linear_time():
        few = nodes_matched()
    assert 5 * few < nodes_matched()


def test_consulting_hears_guards_ranges_replacements_and_assertions():
    def program(x, y, count):
        torch._check(count.item() < 9)
        return x + y if x.shape[0] > 4 and x.shape[0] % 5 else x

    with patches.consulting(ledger := Ledger()):
        captured(program, X, X + 1, T(3))
    heard = [condition for condition, entry in ledger.entries.items() if __file__ in entry.place]
    assert any(map(symbols.is_from_data, sympy.And(*heard).free_symbols))
    assert {sympy.Eq, sympy.Ne, sympy.Lt} <= set(map(type, heard))


def test_consulting_answers_in_the_place_of_capture():
    class Contrary(Ledger):
        def on_sizes(self, question, by_example):
            return False if question.condition.has(4) else None

        def on_data(self, question):
            return True

    with patches.consulting(Contrary()):
        program = captured(lambda x: x.sin() if x.shape[0] > 4 else x.cos() if x.sum().item() > 0 else x, X)
    assert aten.cos.default in targets_in(program)


def test_overhearing_sizes_hears_what_leaves_no_guard():
    heard = []
    with patches.overhearing_sizes(lambda name, left, right: heard.append((name, right))):
        program = captured(lambda x: x * torch.sym_max(x.shape[0], 1) if x.shape[0] > 0 else x, X)
    assert {("gt", 0), ("sym_max", 1)} <= set(heard)
    assert not symbols.guards_of(symbols.environment_of(program))


def test_comparing_floats_hears_a_test_for_nan():
    def program(x):
        number = x.item()
        return x.sin() if number != number else x.cos()

    assert aten.cos.default in targets_in(captured(program, T(1.0)))
    with patches.comparing_floats(lambda name, left, right: name == "ne" or None):
        assert aten.sin.default in targets_in(captured(program, T(1.0)))


def test_keeping_formulas_exact_and_short():
    def formulas():
        found = []

        def program(x):
            n = x.shape[0]
            found.extend(map(symbols.term_of, (n * 0.1 * 3, (n + -n % 4) % 4)))
            return x + 1

        captured(program, X)
        return found

    assert formulas()[0].has(sympy.Float(0.1 * 3))
    with patches.keeping_formulas_exact_and_short():
        product, remainder = formulas()
    assert product.has(sympy.Float(0.1)) and remainder == 0


def test_hiding_idle_autocast():
    def program(x):
        with torch.autocast("cpu", enabled=False):
            return x + 1

    assert len(graphs.modules(captured(program, X))) == 2
    with patches.hiding_idle_autocast():
        assert len(graphs.modules(captured(program, X))) == 1


@pytest.mark.parametrize("is_patched", [False, True])
def test_leaving_attributes_alone(is_patched):
    model = Program(torch.sin)
    model.notes = notes = [1]
    with patches.leaving_attributes_alone() if is_patched else patches.LOCK:
        graphs.capture(model, (X,), {}, None, strict=False)
    assert (model.notes is notes) == is_patched


def test_converting_modules_by_ops():
    layer = torch.nn.Linear(2, 2)
    weight = layer.weight
    with patches.converting_modules_by_ops():
        layer.double()
    assert (weight.dtype, layer.weight.dtype) == (torch.float32, torch.float64)


def test_decomposing():
    with patches.decomposing({aten.sin.default}, lambda usual, of_pytorch: {aten.sin.default: torch.cos}):
        assert exported(torch.sin, X).model.graph[0].op_type == "Cos"


def test_without_the_solver():
    with pytest.raises(Exception, match="Constraints violated"):
        captured(lambda x: x.view(2, 3), X, dim=Dim("n"))
    with patches.without_the_solver():
        assert aten.view.default in targets_in(captured(lambda x: x.view(2, 3), X, dim=Dim("n")))


def test_tracing_gradients():
    def program(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(torch.nn.functional.silu(x).sum(), x)[0]

    with patches.tracing_gradients():
        found = targets_in(captured(program, X))
    assert found & {aten.sigmoid.default, aten.exp.default}  # torch 2.11 decomposes the sigmoid too
    assert aten.silu_backward.default not in found


def test_silent_unless_it_succeeds(capsys):
    def program(x):
        on_another_thread(lambda: print("from another thread", file=sys.stderr))
        return [x][x.sum().int().item()]

    with pytest.raises(Exception, match="data-dependent"):
        captured(program, X)
    assert "def forward" in capsys.readouterr().err
    with pytest.raises(Exception, match="data-dependent"), patches.silent_unless_it_succeeds():
        captured(program, X)
    assert capsys.readouterr().err == "from another thread\n"


def test_taking_formulas_for_sizes():
    asked = []

    def spy(original, *args):
        asked.append(args)
        return original(*args)

    with (
        patches.replaced(torch.fx.experimental.symbolic_shapes, "rebind_unbacked", spy),
        patches.taking_formulas_for_sizes(),
    ):
        program = captured(lambda x, stop: x[: stop.item()] + 1, X, T(3)).run_decompositions({})
    assert any(node.target is aten.slice.Tensor for _, node, _ in asked)
    assert callable(symbols.environment_of(program)._eliminate_unbacked)


def test_remembering_numbers():
    numbers = []

    def read(model):
        numbers.extend(patches.python_number(x) for node in model.graph for x in node.outputs)

    with patches.remembering_numbers(), patches.around_translation(lambda _: None, read):
        exported(lambda x: x * 0.1, X)
    assert 0.1 in numbers


def test_the_steps_of_the_exporter_come_in_this_order():
    seen = []

    def program(x):
        torch._assert_async(x.sum() > 0, "positive")
        return x + 1

    def has_the_assertion(module):
        return any("_assert_async" in str(node.target) for node in module.graph.nodes)

    with (
        patches.before_assertions_go(lambda module: seen.append(has_the_assertion(module))),
        patches.around_translation(lambda x: seen.append(has_the_assertion(x)), lambda x: seen.append(type(x))),
        patches.before_verification(lambda model: seen.append("verified")),
    ):
        exported(program, X, verify=True)
    assert seen == [True, False, ir.Model, "verified"]


def test_exact_identities():
    text = "g (float[3] x) => (float[3] y) { c = Constant <value = float {1.000005}> ()\n z = Mul(x, c)\n y = Neg(z) }"
    assert "Mul" not in [node.op_type for node in optimized(text)]
    with patches.exact_identities():
        assert "Mul" in [node.op_type for node in optimized(text)]


def test_keeping_shapes_within_branches():
    text = """g (bool c, float[n] x) => (float[m] y) { z = Neg(x)
        y = If(c) <then_branch = a () => (float[3] p) { p = Identity(z) },
                   else_branch = b () => (float[n] q) { q = Abs(z) }> }"""
    assert optimized(text)[0].outputs[0].shape == [3]
    with patches.keeping_shapes_within_branches():
        assert optimized(text)[0].outputs[0].shape == ["n"]


def test_naming_new_constants_apart():
    def limits():
        graph = exported(lambda x: (x.clamp(0.0, 1.0).relu(), x.clamp(2.0, 3.0).relu()), X).model.graph
        return [limit.name in graph.initializers for node in graph for limit in node.inputs[1:]]

    assert not all(limits())
    with patches.naming_new_constants_apart():
        assert all(limits())


def test_quiet_about_constant_results(caplog):
    text = """g (bool c, float[1] x) => (float[1] y) {
        y = If(c) <then_branch = a () => (float[1] p) <float[1] p = {1}> { },
                   else_branch = b () => (float[1] q) { q = Abs(x) }> }"""
    with caplog.at_level(logging.WARNING):
        with patches.quiet_about_constant_results():
            optimized(text)
        assert not caplog.records
        optimized(text)
        assert caplog.records


def test_remembering_torchlib_keeps_no_entry_of_an_earlier_export():
    patches.remember_torchlib()
    with patches.remembering_torchlib():
        table = {aten.sin.default: lambda x: opset18.Cos(x)}
        changed, plain = exported(torch.sin, X, custom_translation_table=table), exported(torch.sin, X)
    assert [x.model.graph[0].op_type for x in (changed, plain)] == ["Cos", "Sin"]


def test_a_rounded_size_gets_a_symbol():
    known, seen = {}, []

    class Fitted(torch.nn.Module):
        def forward(self, x):
            known.update({symbols.term_of(size): symbols.term_of(size) for size in x.shape})
            height, width = x.shape
            seen.append(
                torch.sym_int(
                    height * torch.sym_min(96 / torch.sym_min(height, width), 160 / (height * width // 3 + 2))
                )
            )
            return x + 1

    with patches.abbreviating_rounded_sizes(lambda: known, may_add=True):
        torch.export.export(Fitted(), (torch.ones(4, 6),), dynamic_shapes=([torch.export.Dim.DYNAMIC] * 2,))
    assert symbols.is_long(known[symbols.term_of(seen[0])]) and seen[0].node.hint == 64


def test_control_flow_goes_to_its_stand_ins():
    with patches.in_place_of_control_flow(lambda *_: "cond", lambda *_: "loop"):
        assert (torch.cond(True, None, None), torch.while_loop(None, None, ())) == ("cond", "loop")
