import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from skimage import data, transform

from voxmill.errors import UserError
from voxmill.models.resnet import Encoder, ResNet
from voxmill.pipeline.downloads import fetch_from_hub


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [("resnet18", 11_689_512), ("resnet34", 21_797_672), ("resnet50", 25_557_032), ("resnet101", 44_549_160)],
)
def test_with_a_classifier_it_has_the_published_size(kind, parameters):
    with torch.device("meta"):
        encoder = Encoder(kind, 3, 4)
    assert sum(p.numel() for p in encoder.parameters()) + 1000 * (encoder.widths[-1] + 1) == parameters


@pytest.mark.parametrize(("kind", "ndim", "depth"), [("resnet18", 2, 3), ("resnet50", 2, 1), ("resnet18", 3, 1)])
def test_its_context_is_enough_and_no_more_than_a_step_too_much(kind, ndim, depth):
    torch.manual_seed(0)
    model = ResNet(kind, 1, 2, ndim, 4, depth).eval().double()
    side = model.step[-1] * (2 * model.context[-1] // model.step[-1] + 4)
    raw = torch.randn(1, 1, *(9, 16, side)[-ndim:], dtype=torch.float64, requires_grad=True)
    output, reaches = model(raw), []
    assert output.shape == (1, 2, *raw.shape[2:])
    for place in range(side // 2, side // 2 + model.step[-1]):
        (gradient,) = (
            torch.autograd.grad(output[..., 4, :, place].sum(), raw, retain_graph=True)
            if ndim == 3
            else torch.autograd.grad(output[..., place].sum(), raw, retain_graph=True)
        )
        reaches.append((gradient[0, 0].nonzero() - torch.tensor((4, 0, place)[-ndim:])).abs().amax(0))
    reach = torch.stack(reaches).amax(0).tolist()
    assert model.context[-1] - model.step[-1] <= reach[-1] <= model.context[-1]
    assert ndim == 2 or reach[0] == model.context[0]


def test_the_encoder_sees_each_frame_alone():
    model, raw = ResNet("resnet18", 2, 1, 3, 4, 1, per_section=True).eval(), torch.randn(2, 2, 3, 8, 8)
    torch.testing.assert_close(model(raw)[1:, :, 2:], model(raw[1:, :, 2:]))


def test_weights_for_colour_give_a_grey_image_the_same_features():
    colour, grey, image = Encoder("resnet18", 3, 2).eval(), Encoder("resnet18", 1, 1).eval(), torch.randn(1, 1, 16, 16)
    grey.take_pretrained(colour.state_dict())
    torch.testing.assert_close(grey(image)[1], colour(image.repeat(1, 3, 1, 1))[1])


@pytest.mark.parametrize(
    ("ours", "theirs"), [("resnet18", "resnet34"), ("resnet34", "resnet18"), ("resnet34", "resnet50")]
)
def test_weights_of_another_resnet_are_refused(ours, theirs):
    with pytest.raises(UserError, match=f"not the weights of a {ours}"):
        Encoder(ours, 3, 1).take_pretrained(Encoder(theirs, 3, 1).state_dict())


def test_a_run_starts_from_a_file_and_can_keep_the_encoder_frozen(project, capsys):
    weights = Encoder("resnet18", 3, 2).state_dict()
    save_file(weights, "weights.safetensors")
    model = {"kind": "resnet18", "depth": 1, "pretrained": "weights.safetensors"}
    project.change(model=model, training={"freeze": "encoder"}).run_stages(until="segment")
    trained = project.checkpoint(6)["model_state_dict"]
    for name in ("layer1.1.conv2.weight", "bn1.running_mean"):
        assert torch.equal(trained[f"encoder.{name}"], weights[name])

    (project.folder / "weights.safetensors").rename("moved.safetensors")
    assert list(project.change(model={"pretrained": "moved.safetensors"}).plan().runs) == [project.run.name]
    save_file({"conv1.weight": weights["conv1.weight"]}, "moved.safetensors")
    assert "model.pretrained: moved.safetensors: these are not the weights of a resnet18" in project.failure(capsys)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resnet18", "resnet50"])
def test_with_the_hubs_weights_it_knows_a_cat(kind):
    weights, encoder = load_file(fetch_from_hub(f"timm/{kind}.a1_in1k")), Encoder(kind, 3, 4).eval()
    encoder.take_pretrained(weights)
    image = (transform.resize(data.chelsea(), (224, 336)) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    features = encoder(torch.from_numpy(np.moveaxis(image, -1, 0)[None]).float())[-1].mean((2, 3))
    domestic_cats = range(281, 286)
    assert (features @ weights["fc.weight"].T + weights["fc.bias"]).argmax() in domestic_cats


@pytest.mark.slow
def test_a_run_starts_from_the_hub(project):
    assert (
        "the Hugging Face hub did not give it"
        in project.change(model={"kind": "resnet18", "pretrained": "timm/resnet18.none"}).refusal()
    )
    project.change(model={"pretrained": "timm/resnet18.a1_in1k"}, training={"freeze": "encoder"}).train()
    theirs = load_file(fetch_from_hub("timm/resnet18.a1_in1k"))["layer2.1.conv2.weight"]
    assert torch.equal(project.checkpoint(6)["model_state_dict"]["encoder.layer2.1.conv2.weight"], theirs)
