import pytest
import torch

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture
def classifier(example):
    return example("lightning_trainer")


def assert_same_weights(trainer, expected, tolerance):
    weights = [t.lightning_module.state_dict() for t in (trainer, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [
        ("32-true", torch.float32, 1e-5),
        ("16-mixed", torch.float16, 5e-3),
        ("bf16-mixed", torch.bfloat16, 2e-2),
    ],
)
def test_trains_as_on_the_cpu(classifier, output_kinds, precision, dtype, tolerance):
    trainer = classifier.train(precision=precision, **QUIET)
    assert output_kinds == {("mydev:0", dtype)}
    if dtype == torch.float16:
        assert trainer.scaler.get_scale() > 1

    output_kinds.clear()
    assert_same_weights(trainer, classifier.train("cpu", **QUIET), tolerance)
    assert output_kinds == {("cpu", torch.float32)}


@pytest.mark.parametrize(("devices", "index"), [(1, 0), ("1", 0), ([1], 1), ("1,", 1)])
def test_devices_chooses_the_device(classifier, output_kinds, devices, index):
    trainer = classifier.train(epochs=1, devices=devices, **QUIET)
    assert output_kinds == {(f"mydev:{index}", torch.float32)}
    assert trainer.device_ids == [index]
    assert torch.mydev.current_device() == index


def test_resumes_from_a_checkpoint(classifier, output_kinds, tmp_path):
    classifier.train(epochs=1, **QUIET).save_checkpoint(tmp_path / "first.ckpt")
    resumed = classifier.train(resume=tmp_path / "first.ckpt", **QUIET)
    assert output_kinds == {("mydev:0", torch.float32)}
    assert_same_weights(resumed, classifier.train("cpu", **QUIET), 1e-5)


def test_device_stats_count_its_memory(classifier):
    accelerator = classifier.lightning.Trainer(accelerator="mydev", logger=False).accelerator
    held = torch.empty(1 << 20, device="mydev:1")
    assert accelerator.get_device_stats(held.device)["allocated_bytes.all.current"] >= held.nbytes


@pytest.mark.parametrize(
    ("devices", "words"),
    [(2, "one device"), (-1, "one device"), ("0,1", "one device"), ([2], "are 0 to 1")],
)
def test_bad_devices_are_refused(classifier, devices, words):
    with pytest.raises(ValueError, match=words):
        classifier.train(devices=devices)


def test_parallel_strategy_is_refused(classifier):
    trainer = classifier.lightning.Trainer(accelerator="mydev", strategy="ddp", logger=False)
    with pytest.raises(NotImplementedError, match="DDPStrategy is not supported"):
        trainer.accelerator.setup(trainer)
