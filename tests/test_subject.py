"""Models as users have them: each gives the right value, or is refused with the cause."""

import copy
import sys
import threading

import lightning.pytorch as pl
import mlflow
import numpy as np
import pytest
import torch
from support import fitted, mlp
from torch import nn

import bitexp
from bitexp.models.host import TRUE_FLOAT32
from bitexp.models.spec import ModelSpec, Preprocessing
from bitexp.models.subject import Subject


class Around(nn.Module):
    """A network with another ``forward`` around it."""

    def __init__(self, network, forward):
        super().__init__()
        self.network, self.around = network, forward

    def forward(self, x):
        return self.around(self.network, x)


@pytest.fixture(scope="module")
def model(pixels, digits):
    return fitted(mlp, pixels[:3000], digits[1][:3000])


@pytest.fixture(scope="module")
def data(pixels, digits):
    return pixels[-150:], digits[1][-150:]


def metrics(model, data, **options):
    options = {"epsilons": [0.1], "class_pairs": 2, "k": 20} | options
    return bitexp.analyse_model(model, *data, **options).metrics


@pytest.fixture(scope="module")
def expected(model, data):
    return metrics(model, data)


def test_a_confident_network_is_attacked_as_in_exact_arithmetic(model, data):
    confident, (images, labels) = copy.deepcopy(model), data
    for parameter in confident[-1].parameters():
        parameter.data *= 30
    exact, inputs = copy.deepcopy(confident).double(), images.double().requires_grad_()
    logits, truth = exact(inputs), torch.from_numpy(labels)
    assert (confident(images).softmax(dim=1).amax(dim=1) == 1).float().mean() > 0.7
    # The cross-entropy's gradient by the logits, with 1 - p as the sum of the other classes' p.
    slopes = logits.detach().softmax(dim=1).scatter(1, truth[:, None], 0)
    slopes = slopes.scatter(1, truth[:, None], -slopes.sum(dim=1, keepdim=True))
    (gradient,) = torch.autograd.grad(logits, inputs, slopes)
    moved = (inputs + 0.1 * gradient.sign()).clamp(0, 1)
    right = ((exact(moved).argmax(dim=1) == truth) & (logits.argmax(dim=1) == truth)).numpy().mean()
    found = metrics(confident, data)
    assert found["robustness"] == pytest.approx(right) and found["pgd_robustness"] <= right < 0.3
    assert found["attack_success"] > 0.6
    assert found["h_c"] == pytest.approx(bitexp.hessian_correlation(exact, *data), abs=1e-4)


def test_nan_in_the_gradient_or_in_any_images_outputs_is_refused(model, data):
    root = Around(model, lambda network, x: network(x.sqrt() ** 2))
    for function in (bitexp.fgsm_accuracy, bitexp.pgd_accuracy):
        with pytest.raises(bitexp.InputError, match="gradient by the image holds NaN"):
            function(root, *data, [0.1])
    with pytest.raises(bitexp.InputError, match="gradient by the image holds NaN"):
        metrics(root, data)
    images = data[0].clone()
    images[100] = 0
    scaled = Around(model, lambda network, x: network(x / x.flatten(1).amax(1).view(-1, 1, 1, 1)))
    for call in (
        lambda: bitexp.fgsm_accuracy(scaled, images, data[1], [0]),
        lambda: bitexp.hessian_correlation(scaled, images, data[1]),
        lambda: bitexp.extract_bits(scaled, images),
        lambda: metrics(scaled, (images, data[1]), measures="accuracy"),
    ):
        with pytest.raises(bitexp.InputError, match="NaN"):
            call()


def test_a_forward_that_overwrites_its_input_changes_no_image_and_no_number(model, data, expected):
    greedy = Around(model, lambda network, x: network(x.mul_(2) / 2))
    images = data[0].numpy().copy()
    assert metrics(greedy, (images, data[1])) == pytest.approx(expected)
    assert bitexp.fgsm_accuracy(greedy, images, data[1], [0.1]) == expected["robustness"]
    assert bitexp.pgd_accuracy(greedy, images, data[1], [0.1]) == expected["pgd_robustness"]
    for _ in range(2):
        assert bitexp.hessian_correlation(greedy, images, data[1]) == pytest.approx(expected["h_c"])
        bitexp.extract_bits(greedy, images)
    assert np.array_equal(images, data[0])


class Switching(nn.Module):
    """Keeps its mode in an attribute of its own, as layers that merge weights do."""

    def __init__(self):
        super().__init__()
        self.sign = -1

    def train(self, mode=True):
        self.sign = -1 if mode else 1
        return super().train(mode)

    def forward(self, x):
        return self.sign * x


def test_layers_hear_of_their_mode_through_their_own_methods(model, data, expected):
    switching = nn.Sequential(copy.deepcopy(model), Switching()).train()
    switching[0][1].eval()
    assert metrics(switching, data)["robustness"] == expected["robustness"]
    assert switching[1].sign == -1 and switching[0].training and not switching[0][1].training


def test_identity_covers_behaviour(tmp_path):
    source = (
        "from torch import nn\nclass Net(nn.Linear):\n    def forward(self, x):\n        return "
    )
    digests = []
    for number, body in enumerate(["x.flatten(1)", "(1 - x).flatten(1)"]):
        # The classes have one name and equal weights, and their code is not saved with them.
        module = type(sys)("user_net")
        exec(f"{source}super().forward({body}).relu()", vars(module))
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "user_net", module)
            torch.manual_seed(0)
            folder = tmp_path / str(number)
            options = {"serialization_format": "pickle", "pip_requirements": []}
            mlflow.pytorch.save_model(module.Net(16, 3), folder, **options)
            given = Preprocessing((0.0,), (1.0,), (4, 4))
            digests += [ModelSpec(str(folder), None, given, each).load().digest for each in "ab"]
    assert digests[0] == digests[1] != digests[2] == digests[3]


def test_identity_covers_what_no_attribute_or_state_dict_shows(model, data):
    def digest(factor):
        return Subject(Around(model, lambda network, x: network(x * factor)), data[0]).digest

    assert digest(2) == digest(2) != digest(3)
    assert digest(torch.ones(28)) == digest(torch.ones(28)) != digest(torch.zeros(28))


def test_detection_takes_the_deepest_layer_and_not_the_highest_number(cnn, data):
    record = bitexp.analyse_model(cnn, *data, layers="relu:1,relu", measures="detection,fiedler")
    assert record.tags["bitexp.detection_layer"] == "relu"
    assert record.metrics["fiedler_accuracy"] == record.metrics["fiedler_accuracy_layer_1"]


def test_a_model_that_squeezes_works_on_a_batch_of_one(model, data):
    squeezing = Around(model, lambda network, x: network(x).squeeze())
    count = Subject(squeezing, data[0]).batch_size + 1
    images, labels = data[0].repeat(6, 1, 1, 1)[:count], np.tile(data[1], 6)[:count]
    for function in (bitexp.fgsm_accuracy, bitexp.pgd_accuracy):
        assert function(squeezing, images, labels, [0.1]) == function(model, images, labels, [0.1])
    assert len(bitexp.extract_bits(squeezing, images[:1], 1)["network.2"]) == 1


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.TransformerEncoderLayer(28, 2, 16), nn.Linear(28, 10)

    def forward(self, x):
        return self.head(self.layer(x.transpose(0, 1)).mean(dim=0))


@pytest.mark.parametrize("tokens", [2, 3, 28])
def test_sequence_first_layers_are_tapped(pixels, tokens):
    model, images, seen = Encoder().eval(), pixels[:5, 0, 14 - tokens // 2 :][:, :tokens], []
    with model.layer.linear1.register_forward_hook(lambda *call: seen.append(call[2])):
        model(images)
    bits = bitexp.extract_bits(model, images)["layer.relu#1"]
    assert np.array_equal(bits, seen[0].transpose(0, 1).flatten(1) > 0)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_tokens_merged_into_the_batch_axis_are_tapped(pixels, order):
    def forward(layer, x):
        rows = x.permute(*order, 2)
        return layer(rows.flatten(0, 1)).relu().unflatten(0, rows.shape[:2]).mean(dim=order[1])

    model, images = Around(nn.Linear(28, 6), forward), pixels[:5, 0]
    bits = bitexp.extract_bits(model, images)["relu#1"]
    assert np.array_equal(bits, model.network(images).flatten(1) > 0)


def test_a_backbone_without_gradients_skips_only_the_attacks(model, data, expected):
    def forward(network, x):
        with torch.no_grad():
            x = network[:3](x)
        return network[3:](x)

    record = bitexp.analyse_model(Around(model, forward), *data, class_pairs=2, k=20)
    assert [note.split()[0] for note in record.notes if "no_grad" in note] == [
        "robustness",
        "detection",
    ]
    for name in ("accuracy", "fiedler_accuracy", "smearing", "h_c"):
        assert record.metrics[name] == pytest.approx(expected[name])


class Logging(pl.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        self.log("brightness", x.mean(), on_step=True)
        return {"logits": self.network(x), "brightness": x.mean()}

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0])["logits"], batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def test_wrappers_change_no_number(model, data, expected):
    with torch.inference_mode():
        inferred = copy.deepcopy(model)
    inner = nn.Sequential(*(torch.compile(layer, fullgraph=True) for layer in model))
    for form in (inferred, torch.compile(model, fullgraph=True), inner, Logging(model)):
        assert metrics(form, data) == pytest.approx(expected)
    assert list(bitexp.extract_bits(inner, data[0])) == ["2", "4"]
    with torch.autocast("cpu"):
        assert metrics(model, data) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore")
def test_a_forward_that_logs_works_in_the_callback_and_logs_nothing_more(model, data, expected):
    callback = bitexp.BitexpCallback(*data, measures="h_c")
    trainer = pl.Trainer(max_epochs=1, barebones=False, logger=False, callbacks=[callback])
    black = [(torch.zeros(4, 1, 28, 28), torch.zeros(4, dtype=torch.long))]
    trainer.fit(Logging(copy.deepcopy(model)), iter(black))
    assert callback.records[1].metrics["h_c"] == pytest.approx(expected["h_c"])
    assert trainer.callback_metrics["brightness"] == 0


def test_one_logit_is_two_classes(data):
    torch.manual_seed(0)
    images, labels = data[0], data[1] % 2
    one = nn.Sequential(nn.Flatten(), nn.Linear(784, 1))
    two = Around(one, lambda network, x: torch.cat([0 * network(x), network(x)], dim=1))
    found, right = (bitexp.fgsm_accuracy(m, images, labels, [0, 0.002]) for m in (one, two))
    assert found.tolist() == right.tolist() and found[1] < found[0]


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda network, x: (network(x), network(x)), "must return logits"),
        (lambda network, x: network(x - x.mean(dim=0)), "rest of its batch"),
        (
            lambda network, x: (
                network(x) + torch.tensor(np.random.default_rng().random((len(x), 10)))
            ),
            "random",
        ),
        (lambda network, x: network(x)[:, :1].sigmoid(), "remove its sigmoid"),
        (lambda network, x: {}["weights"], "fails on a batch of images: KeyError"),
    ],
)
def test_a_model_that_cannot_be_used_gets_its_cause(model, data, forward, cause):
    with pytest.raises(bitexp.InputError, match=cause):
        bitexp.fgsm_accuracy(Around(model, forward), *data, [0.1])


@pytest.fixture
def shortened_products():
    backends = {torch.backends.mkldnn.matmul: "bf16", torch.backends.cuda.matmul: "tf32"}
    before = {backend: backend.fp32_precision for backend in backends}
    for backend, precision in backends.items():
        backend.fp32_precision = precision
    yield
    for backend, precision in before.items():
        backend.fp32_precision = precision


def test_overlapping_jobs_keep_true_float32_until_the_last_ends(model, data, shortened_products):
    matmul, seen = torch.backends.mkldnn.matmul, []
    entered, left = threading.Event(), threading.Event()

    def outlasting():
        with Subject(model, data[0]).in_use():
            entered.set()
            left.wait()
            seen.append(matmul.fp32_precision)

    with Subject(model, data[0]).in_use():
        (thread := threading.Thread(target=outlasting)).start()
        entered.wait()
    left.set()
    thread.join()
    assert seen == ["ieee"] and matmul.fp32_precision == "bf16"


def test_tf32_is_off_on_a_gpu_and_is_put_back(shortened_products):
    cuda, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with TRUE_FLOAT32["cuda"]:
        with TRUE_FLOAT32["cuda"]:
            pass
        assert (cuda.fp32_precision, cudnn.conv.fp32_precision) == ("ieee", "ieee")
    assert (cuda.fp32_precision, cudnn.conv.fp32_precision) == ("tf32", "tf32")


@pytest.mark.usefixtures("unrendered")
def test_a_sweep_leaves_the_processs_seeds_alone(client, small_model, photos, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    torch.rand(1)
    before = torch.get_rng_state()
    bitexp.fiedler_sweep(**small_model, data=photos, groups="tench,52", layers=1, k=9)
    assert torch.equal(torch.get_rng_state(), before)
