import gguf
import numpy as np
import pytest
from helpers import assert_close, fresh_logits, tokens

import llamapy

pytestmark = pytest.mark.on_gpus


def test_a_layers_rms_norm_recomputed_in_numpy(smol):
    seen = {}
    with smol.context(n_ctx=64, hooks=dict.fromkeys(["l_out-4", "attn_norm-5"], seen.__setitem__)) as context:
        context.sequence().feed("The capital of France is")
    weight = next(t.data for t in gguf.GGUFReader(smol.path).tensors if t.name == "blk.5.attn_norm.weight")
    inputs, epsilon = seen["l_out-4"], float(smol.metadata["llama.attention.layer_norm_rms_epsilon"])
    assert inputs.shape == (5, 576)
    expected = inputs / np.sqrt(np.mean(inputs**2, axis=-1, keepdims=True) + epsilon) * weight
    assert_close(seen["attn_norm-5"], expected, 1e-5)


def test_hooks_see_copies_and_change_nothing(model):
    names = []

    def spoil(name, values):
        names.append(name)
        values[...] = 0

    assert_close(fresh_logits(model, tokens(9), hooks={"*": spoil}), fresh_logits(model, tokens(9)), 1e-5)
    assert {"l_out-0", "l_out-1", "Qcur-0", "result_output"} <= set(names)


def test_a_context_without_hooks_never_calls_back_to_python(model, monkeypatch):
    create, callbacks = llamapy.native.llama_init_from_model, []

    def spy(model, params):
        # The shim's own callback passes on to the one in its user data.
        callbacks.append(bool(params.cb_eval_user_data))
        return create(model, params)

    monkeypatch.setattr(llamapy.native, "llama_init_from_model", spy)
    model.context()
    model.context(hooks={"l_out-0": print})
    assert callbacks == [False, True]


def test_a_pattern_that_matches_nothing_lists_the_names(model):
    with pytest.raises(ValueError, match=r"'layer-0'.*l_out-\*"):
        model.context(hooks={"layer-0": print})
    with pytest.raises(TypeError, match="functions"):
        model.context(hooks={"l_out-0": 5})


def test_a_hooks_exception_fails_the_call_and_not_the_context(model):
    actions = [lambda: 1 / 0, lambda: context.generate("b")]
    context = model.context(hooks={"l_out-0": lambda _name, _values: actions and actions.pop()()})
    with pytest.raises(llamapy.Error, match="its own context"):
        context.generate("abc")
    with pytest.raises(ZeroDivisionError):
        context.generate("abc")
    assert_close(context.sequence().feed("abc").logits, fresh_logits(model, "abc"))


def test_a_hook_can_close_its_context(model):
    context = model.context(hooks={"l_out-0": lambda _name, _values: context.close()})
    with pytest.raises(llamapy.ClosedError):
        context.generate("abc")
