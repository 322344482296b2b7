"""add_cnt and fold."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from dt_cnt import add_cnt, fold
from tests.cnt.networks import IMAGES, NETWORKS, TOKENS, convolutional, on_tokens

LABELS = torch.tensor([0, 1, 2, 1, 0])
pytestmark = pytest.mark.filterwarnings(
    "ignore:The PyTorch API of nested tensors", "ignore:In evaluation mode"
)


def shake(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return module


def make(kind):
    torch.manual_seed(0)
    build, shape, options = NETWORKS[kind]
    net = shake(build())
    return net, add_cnt(net, num_targets=3, **options), torch.randn(shape)


def hints():
    return torch.rand(5), 3 * torch.randn(5, 3)


every_kind = pytest.mark.parametrize("kind", NETWORKS)


@every_kind
def test_outputs_are_kept_until_training_moves_them(kind):
    net, model, x = make(kind)
    assert_close(model(x, target=LABELS), net(x))
    with torch.no_grad():
        before = net.eval()(x)
        assert_close(model.eval()(x), before)
    F.cross_entropy(model.train()(x, target=LABELS), LABELS).backward()
    assert all(site.modulation.weight.grad.any() for site in model.sites)
    torch.optim.SGD(model.parameters(), 0.1).step()
    with torch.no_grad():
        assert not torch.allclose(model.eval()(x), before)
        assert torch.equal(net(x), before)


@every_kind
@torch.no_grad()
def test_each_example_gets_the_plain_network_that_its_hint_folds_to(kind):
    net, model, x = make(kind)
    (t, y), model = hints(), shake(model).eval()
    logits = model(x, hint=(t, y))
    assert not torch.allclose(logits, model(x, hint=(t, -y)), atol=1e-3)
    for i in range(len(x)):
        plain = fold(model, hint=(t[i], y[i]))
        assert_close(plain(x)[i], logits[i], atol=1e-4, rtol=1e-4)
    if "places" not in kind:
        net.load_state_dict(plain.state_dict())
        assert (repr(plain), type(plain)) == (repr(net), type(net))
        assert torch.equal(net.eval()(x), plain(x))
    assert not any(m._forward_pre_hooks or "forward" in vars(m) for m in plain.modules())
    assert torch.equal(model(x, hint=(t, y)), logits)


def test_the_formula_holds_before_a_fused_activation():
    _, model, x = make("fused activation")
    (t, y), (conv, norm, _, head) = hints(), shake(model).net
    scale, shift = (model.embedding(t, y) @ model.sites[0].modulation.weight.T).chunk(2, dim=1)
    h = conv(x).movedim(1, -1)
    h = (h - h.mean((0, 1, 2))) / (h.var((0, 1, 2), correction=0) + 1e-5).sqrt()
    h = h * (norm.weight + scale)[:, None, None] + (norm.bias + shift)[:, None, None]
    assert_close(model(x, hint=(t, y)), head(h.relu().movedim(-1, 1).flatten(1)))


def test_only_the_terms_that_a_layer_has_are_conditioned():
    rows = {
        kind: len(make(kind)[1].sites[0].modulation.weight) for kind in ("RMSNorm", "LayerNorm")
    }
    assert rows == {"RMSNorm": 8, "LayerNorm": 16}


@every_kind
def test_copies_state_dicts_and_autocast(kind):
    _, model, x = make(kind)
    shake(model)(x, target=LABELS).sum().backward()
    hint = hints()
    expected = model.eval()(x, hint=hint)
    rebuilt = make(kind)[1].eval()
    rebuilt.load_state_dict(model.state_dict())
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), rebuilt]
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(x, hint=hint).float(), expected, atol=0.4, rtol=0.1)
    shake(model)
    for other in copies:
        assert_close(other(x, hint=hint), expected)


@pytest.mark.parametrize(
    "kind", ["fused activation", "channels first", "encoder, sequence first", "places by name"]
)
def test_it_compiles_to_one_graph(kind):
    torch.compiler.reset()
    _, model, x = make(kind)
    compiled, hint = torch.compile(shake(model), backend="aot_eager", fullgraph=True), hints()
    compiled(x, target=LABELS).sum().backward()
    assert model.embedding.target[0].weight.grad.any()
    assert_close(compiled.eval()(x, hint=hint), model(x, hint=hint))
    assert_close(fold(compiled, (1, hint[1][0]))(x), model(x, hint=(1, hint[1][0])))


@pytest.mark.parametrize(
    ("method", "training", "reads"), [("cnt", 1, 1), ("cnt", 0, 0), ("only-noise", 1, 0)]
)
def test_labels_are_read_only_in_training_with_cnt(method, training, reads):
    model = shake(add_cnt(on_tokens(nn.LayerNorm(8)), 3, method=method)).train(bool(training))
    x, outputs = torch.randn(TOKENS), []
    for target in (LABELS, F.one_hot(LABELS).float(), (LABELS + 1) % 3):
        torch.manual_seed(1)
        outputs.append(model(x, target=target))
    assert torch.equal(outputs[0], outputs[1])
    assert torch.equal(outputs[0], outputs[2]) != reads


def test_a_clean_hint_is_learned_and_pure_noise_gives_chance():
    torch.manual_seed(0)
    model = add_cnt(nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Linear(16, 3)), 3)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(100):
        x, labels = torch.randn(512, 4), torch.randint(3, (512,))  # x says nothing
        optimiser.zero_grad()
        F.cross_entropy(model(x, target=labels), labels).backward()
        optimiser.step()
    hinted = model.eval()(x, hint=(0.05, 2.0 * F.one_hot(labels) - 1))
    assert (hinted.argmax(1) == labels).float().mean() > 0.95
    assert (model(x, target=labels).argmax(1) == labels).float().mean() < 0.42


def test_fold_without_a_hint_fixes_one_draw():
    _, model, x = make("GroupNorm")
    plain = fold(shake(model).eval(), generator=torch.Generator().manual_seed(4))
    z = torch.randn(1, 3, generator=torch.Generator().manual_seed(4))
    assert_close(plain(x), model(x, hint=(1.0, z)))


class HandWrittenRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))


class Offset(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, 1 + self.weight, self.bias)


class FusedSync(nn.SyncBatchNorm):
    pass


class ByHand(nn.LayerNorm):
    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) * self.weight + self.bias


@pytest.mark.parametrize("norm", [HandWrittenRMSNorm(), Offset(4), ByHand(4), FusedSync(4)])
def test_what_cannot_be_conditioned_is_refused_by_name_and_can_be_skipped(norm):
    net = nn.Sequential(nn.GroupNorm(1, 2), convolutional(norm))
    with pytest.raises(ValueError, match=rf"'1\.1' \({type(norm).__name__}\)"):
        add_cnt(net, 3)
    assert [site.name for site in add_cnt(net, 3, skip=["1"]).sites] == ["0"]
    assert len(add_cnt(net, 3, skip=["1.1"], places={"1.1": 4}).sites) == 2


@pytest.mark.parametrize(
    ("net", "options", "cause"),
    [
        (on_tokens(nn.ReLU()), {}, "no norm layer"),
        (on_tokens(nn.LayerNorm(8, elementwise_affine=False)), {}, "'1' is skipped or has no"),
        (on_tokens(nn.ReLU()), {"places": ["9"]}, "names '9'"),
        (on_tokens(nn.ReLU()), {"places": ["1"]}, "how many channels"),
        (on_tokens(nn.LayerNorm(8)), {"places": ["1"]}, "cannot be a place"),
        (on_tokens(nn.LayerNorm(8)), {"noise": "pink"}, "pink"),
        (convolutional(nn.LazyBatchNorm2d()), {}, "lazy"),
        (add_cnt(on_tokens(nn.LayerNorm(8)), 3), {}, "conditional already|replaced"),
    ],
)
def test_bad_arguments(net, options, cause):
    with pytest.raises(ValueError, match=cause):
        add_cnt(net, 3, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": LABELS + 1}, "between 0 and 2"),
        ({"target": torch.ones(5, 4)}, "soft labels"),
        ({"target": LABELS[:3]}, "batch of 5, but there are 3 hints"),
        ({"hint": (torch.ones(5), torch.ones(5, 2))}, "a hint is"),
    ],
)
def test_bad_calls(options, cause):
    _, model, x = make("BatchNorm")
    with pytest.raises(ValueError, match=cause):
        model(x, **options)


def test_ways_to_lose_the_conditioning_are_noticed():
    _, model, x = make("BatchNorm")
    with pytest.warns(UserWarning, match="without target"):
        model(x)
    with pytest.warns(UserWarning, match="evaluation mode"):
        copy.deepcopy(model).eval()(x, target=LABELS)
    with pytest.raises(RuntimeError, match="outside a call"):
        checkpoint(model.net, x, use_reentrant=False)
    with pytest.raises(ValueError, match="one hint"):
        fold(model, hints())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_replaced_layer_is_noticed(compiled):
    torch.compiler.reset()
    _, model, x = make("BatchNorm")
    call = torch.compile(model, backend="eager") if compiled else model
    call(x, target=LABELS)
    model.net[1] = nn.BatchNorm2d(4)
    with pytest.raises(RuntimeError, match="replaced after"):
        call(x, target=LABELS)


@pytest.mark.parametrize("convert_last", [True, False])
def test_sync_batchnorm_stays_conditioned_when_compiled(convert_last):
    torch.compiler.reset()
    net, model, _ = make("BatchNorm")
    x, hint, convert = torch.randn(IMAGES), hints(), nn.SyncBatchNorm.convert_sync_batchnorm
    synced = convert(copy.deepcopy(model)) if convert_last else add_cnt(convert(net), 3)
    synced.load_state_dict(shake(model).state_dict())
    for one in (model, torch.compile(synced, backend="aot_eager")):
        one(x, hint=hint).square().sum().backward()
    assert synced.sites[0].modulation.weight.grad.any()
    assert_close(*([p.grad for p in m.parameters()] for m in (model, synced)), atol=1e-4, rtol=1e-4)
    one_hint = 1, hint[1][0]
    assert_close(fold(synced.eval(), one_hint)(x), model.eval()(x, hint=one_hint))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "target",
    [
        torch.tensor([0, 1, -100, 1, 0]),
        2 * F.one_hot(LABELS) - 1.0,
        3 * F.one_hot(LABELS),
        torch.full((5, 3), torch.nan),
    ],
    ids=["ignore index", "signed", "counts", "nan"],
)
def test_targets_outside_their_range_are_refused(target, compiled):
    torch.compiler.reset()
    _, model, x = make("BatchNorm")
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with pytest.raises(RuntimeError if compiled else ValueError, match="ignore index"):
        call(x, target=target)


def test_one_target_takes_no_class_index_above_one():
    with pytest.raises(ValueError, match="between 0 and 1"):
        add_cnt(on_tokens(nn.LayerNorm(8)), 1)(torch.randn(TOKENS), target=LABELS)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    ],
)
def test_computed_weights_train_and_fold(change, before):
    net, model, x = make("BatchNorm")
    change(net[0] if before else model.net[0])
    model = shake(add_cnt(net, 3) if before else model)
    model(x, target=LABELS).sum().backward()
    hint = 0.5, torch.randn(3)
    assert_close(fold(model.eval(), hint)(x), model(x, hint=hint), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("term", ["weight", "bias"])
def test_a_pruned_norm_is_refused_at_once_by_name(term):
    net, model, x = make("BatchNorm")
    for layer in (net[1], model.net[1]):
        prune.l1_unstructured(layer, term, 0.5)
    with pytest.raises(ValueError, match=r"'1'.*pruning"):
        add_cnt(net, 3)
    with pytest.raises(RuntimeError, match=r"'1'.*pruned"):
        model(x, target=LABELS)


def test_two_threads_in_one_model_each_keep_their_own_hint():
    _, model, x = make("LayerNorm")
    both, given = threading.Barrier(2, timeout=30), [hints(), hints()]
    expected = [shake(model).eval()(x, hint=given[0]), model(x, hint=given[1])]
    model.net.register_forward_pre_hook(lambda *_: (both.wait(), None)[1])
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(lambda hint: model(x, hint=hint), given)), expected)


def test_a_replica_of_data_parallel_is_refused():
    _, model, x = make("LayerNorm")
    with pytest.raises(RuntimeError, match="DataParallel"):
        model._replicate_for_data_parallel()(x, target=LABELS)
