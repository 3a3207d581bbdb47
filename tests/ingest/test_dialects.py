"""Each way of printing gives back what was printed. The lines are written here, in the manner of each trainer."""

import pytest
from logs import curve, kinds, read, values

LOSSES = {10: 4.25, 20: 3.5, 30: 2.875, 40: 2.125}
BAR = "{s}%|██▌       | {s}/100 [00:{s}<01:10,  1.00it/s"

STEPPED = {
    "colon": "step: {s} loss: {x}",
    "equals": "step={s} loss={x} lr=1e-3",
    "spaces": "iter {s} loss {x} lr 0.001",
    "tight": "it:{s}|loss:{x}|acc:0.5",
    "tabs": "Iteration {s}\tLoss\t{x}",
    "sentence": "After step {s}, the training loss is {x}.",
    "loss at": "Average loss at step {s}: {x}",
    "of": "Step {s} of 100 -> loss = {x}",
    "bare fraction": "[{s:5}/100] Loss: {x} - Acc: 0.5",
    "label": "{s}: {x}, {x} avg loss, 0.001 rate, 3.1 seconds",
    "glued number": "step{s} loss:{x}",
    "tensor": "step {s} loss tensor({x}, device='cuda:0', grad_fn=<NllLossBackward0>)",
    "jax array": "{{'step': {s}, 'loss': Array({x}, dtype=float32)}}",
    "numpy": "{{'step': {s}, 'loss': np.float32({x})}}",
    "scientific": "step {s:.2e} loss {x:.6E}",
    "camel case": "globalStep={s} trainLoss={x}",
    "full-width colon": "step\uff1a{s}\uff0closs\uff1a{x}",
    "nested json": '{{"step": {s}, "train": {{"loss": {x}, "tags": [1, 2]}}, "note": "loss: 9"}}',
    "long json": '{{"key": "loss", "value": {x}, "step": {s}}}',
    "docker": '{{"log":"step {s} loss {x}\\n","stream":"stdout","time":"2025-01-02T03:04:{s}.5Z"}}',
    "kubernetes": "[pod/job-0/main] 2025-01-02T03:04:{s}.123456789Z step {s} loss {x}",
    "ray": "\x1b[36m(RayTrainWorker pid=812, ip=10.0.0.7)\x1b[0m step {s} loss {x}",
    "mpi": "[1,0]<stdout>:step {s} loss {x}",
    "srun": " 3: step {s} loss {x}",
    "loguru": "2025-01-02 03:04:{s}.120 | INFO     | __main__:evaluate_and_train:88 - step {s} loss {x}",
    "python logging": "INFO:root:step {s} loss {x}",
    "megatron": (
        " iteration {s:8}/     100 | consumed samples: {s}0 | lm loss: {x:.6E} | loss scale: 1.0 | grad norm: 0.5 |"
    ),
    "nemo": (
        "Training epoch 0, iteration {s}/99 | lr: 3e-06 | global_batch_size: 8 | global_step: {s} | "
        "reduced_train_loss: {x}"
    ),
    "deepspeed": "steps: {s} loss: {x} iter time (s): 0.6 samples/sec: 850.1",
    "torchtitan": (
        "[rank0]:[titan] 2025-01-02 03:04:{s},120 - root - INFO - \x1b[31mstep: {s}  \x1b[32mloss:  {x}  tps: 5,120"
    ),
    "maxtext": (
        "I0102 03:04:{s}.5 1234 metric_logger.py:9] completed step: {s}, seconds: 0.5, Tokens/s/device: 9.5, loss: {x}"
    ),
    "levanter": (
        "2025-01-02T03:04:{s} - 0 - tqdm_logging - INFO :: Progress on:train {s}.0it/100it rate:1.1s/it "
        "remaining:01:00 "
        "elapsed:00:{s} postfix:loss={x}"
    ),
    "nanogpt": "iter {s}: loss {x}, time 263.86ms, mfu 9.31%",
    "llm.c": (
        "step {s:4}/100 | loss {x} (+0.12z)| norm 0.31 (-0.40z)| lr 6.00e-04 | 301.2 ms | 41.0% bf16 MFU | 1741 tok/s"
    ),
    "fairseq": (
        "2025-01-02 03:04:{s} | INFO | train_inner | epoch 001:  {s} / 900 loss={x}, nll_loss=1.5, num_updates={s}"
    ),
    "timm": "Train: 0 [{s:4}/100 ( 4%)]  Loss: {x} (5.01)  Time: 0.320s,  400.32/s  LR: 1.000e-05  Data: 0.01 (0.02)",
    "mmengine": (
        "01/02 03:04:{s} - mmengine - INFO - Iter(train) [{s:5}/100]  lr: 1e-03  eta: 1:55:30  loss: {x}  "
        "decode.loss_ce: 0.1"
    ),
    "detectron2": (
        "[01/02 03:04:{s} d2.utils.events]:  eta: 0:50:49  iter: {s}  total_loss: {x}  loss_cls: 0.05  max_mem: 900M"
    ),
    "paddle": (
        "[2025/01/02 03:04:{s}] ppocr INFO: epoch: [1/5], global_step: {s}, lr: 0.001, loss: {x}, ips: 50.1 samples/s"
    ),
    "composer": (
        "[batch={s}/100]:\n\t Train time/batch: {s}\n\t Train loss/train/total: {x}\n\t Train lr-AdamW/group0: 0.01"
    ),
    "block": "===== Step {s} =====\n  loss: {x}\n  accuracy: 0.{s}",
    "two-cell table": "----------\n| train/     |      |\n|    loss    | {x} |\n|    step    | {s} |\n----------",
    "tqdm postfix": "\r" + BAR + ", loss=9.9]\r" + BAR + ", loss={x}]",
    "two counters": "epoch: 1/9, cur_iter=7/900, acc_iter={s}, loss={x}",
    "lightning": "\rEpoch 0: " + BAR + ", v_num=2, train_loss={x}]",
    "hugging face": "\r     \r{{'loss': {x}, 'learning_rate': 1e-05, 'epoch': 0.{s}}}\n\r" + BAR + "]",
    "hugging face, glued": "\r" + BAR + "]{{'loss': '{x}', 'epoch': '0.{s}'}}",
}


@pytest.mark.parametrize("template", STEPPED.values(), ids=STEPPED)
def test_steps_and_losses(template):
    report = read("".join(template.format(s=step, x=loss) + "\n" for step, loss in LOSSES.items()))
    assert curve(report) == list(LOSSES.items())
    assert report.roles["eval_loss"] is None and kinds(report) == [] and len(report.history.attempts) == 1


BY_EPOCH = {
    "one line": "Epoch {e}: train loss {x}, val loss {v}",
    "two lines": "Epoch {e}/4\n-----\ntrain Loss: {x} Acc: 0.{e}\nval Loss: {v} Acc: 0.9{e}",
    "sections": "Epoch {e} | Train: loss {x}, acc 0.{e} | Valid: loss {v}, acc 0.9{e}",
    "litgpt": "Epoch {e} | loss train: {x}, val: {v} | iter time: 500.12 ms",
    "test set": "Epoch {e} loss: {x}\nTest set: Average loss: {v}, Accuracy: 90{e}/1000 (90.{e}%)",
    "mode": '{{"mode": "train", "epoch": {e}, "loss": {x}}}\n{{"mode": "val", "epoch": {e}, "loss": {v}}}',
    "colossalai": "colossalai - colossalai - 2025-01-02 03:0{e}:00,5 INFO: [Epoch {e} / Train]: Loss = {x} | LR = 0.1\n"
    "colossalai - colossalai - 2025-01-02 03:0{e}:09,5 INFO: [Epoch {e} / Test]: Accuracy = 0.{e} | Loss = {v}",
    "keras 2": (
        "Epoch {e}/4\n\r 1/50 [>.......] - ETA: 9s - loss: 9.9\b\b\b\r50/50 [========] - 2s 40ms/step - loss: {x} - "
        "val_loss: {v}"
    ),
    "keras 3": (
        "Epoch {e}/4\n 7/50 ━━━━━━━━ 1s 4ms/step - loss: 9.9\n50/50 ━━━━━━━━ 2s 4ms/step - loss: {x} - val_loss: {v}"
    ),
    "keras, quiet": "Epoch {e}/4\n50/50 - 2s - loss: {x} - val_loss: {v} - 2s/epoch - 40ms/step",
    "two bars": (
        "train: 100%|███| 9/9 [00:03<00:00, 3it/s, loss={x}]\nvalid: 100%|███| 4/4 [00:01<00:00, 4it/s, loss={v}]"
    ),
    "yolo": (
        "  Epoch  GPU_mem  box_loss  val_loss  Size\n  {e}/4  2.1G  {x}  {v}  640: 100%|███| 8/8 [00:02<00:00, 3.2it/s]"
    ),
}
TABLES = {
    "fastai": ("epoch  train_loss  valid_loss  time", "{e}      {x}    {v}    00:12"),
    "markdown": ("| Training Loss | Epoch | Validation Loss |\n|:---:|:---:|:---:|", "| {x} | {e}.0 | {v} |"),
    "empty cells": ("  epoch    train_loss    best    valid_loss", "{e:7}{x:14}        {v:14}"),
    "pandas": ("   Epoch Training Loss Validation Loss", "{e}{e:7}{x:14}{v:16}"),
}


@pytest.mark.parametrize(
    "header, template", [("", text) for text in BY_EPOCH.values()] + list(TABLES.values()), ids=[*BY_EPOCH, *TABLES]
)
def test_training_and_evaluation_by_epoch(header, template):
    train = list(LOSSES.values())
    rows = [template.format(e=epoch, x=loss, v=loss + 0.5) for epoch, loss in enumerate(train, 1)]
    report = read("\n".join(["Some words first.", header, *rows, ""]))
    assert values(report) == train
    assert values(report, "eval_loss") == [loss + 0.5 for loss in train]
    assert kinds(report) == [] and len(report.history.attempts) == 1


@pytest.mark.parametrize("template", ["Epoch [{e}/2], Step [{b}/20], Loss: {x}", "Epoch: [{e}][{b}/20] loss {x} (3.0)"])
def test_a_count_that_starts_again_each_epoch_is_no_restart(template):
    rows = [template.format(e=e, b=b, x=9 - e - b / 100) for e in (1, 2) for b in (10, 20)]
    report = read("\n".join(rows) + "\n")
    assert [step for step, _ in curve(report)] == [10, 20, 30, 40] and len(report.history.attempts) == 1


def test_steps_stay_unknown_where_the_length_of_an_epoch_is():
    report = read("".join(f"[{e}, {b:5}] loss: {9 - e - b / 1e4}\n" for e in (1, 2) for b in (2000, 4000)))
    assert curve(report) == [(None, 7.8), (None, 7.6), (None, 6.8), (None, 6.6)]


def test_numbers_in_names_units_and_separators():
    line = (
        "step {0},000 | loss {0}.5 | layer/1/norm 1{0} | top-5 acc: 9{0}% | tokens: {0}.5k | memory: "
        "3.{0}GiB\nlayer/2/norm: 2{0}\n"
    )
    report = read("".join(map(line.format, range(1, 5))))
    last = {key: curve(report, key)[-1] for key in report.series}
    expected = {
        "loss": 4.5,
        "layer/1/norm": 14,
        "layer/2/norm": 24,
        "top-5 acc": 94,
        "tokens": 4500,
        "memory (GiB)": 3.4,
    }
    assert last == {key: (4000, value) for key, value in expected.items()}


def test_settings_code_advice_and_samples_are_neither_metrics_nor_evidence():
    start = (
        "Namespace(lr=0.1, loss_weight=2.0, epochs=3)\n  loss_scale ............ 128\nz_loss: 0.0001\nlearning_rate: "
        "0.1\n"
        "    val_loss = 0.0\n+ python train.py --loss 3 --step 9\n  (0): Linear(in_features=4, out_features=8)\n"
        "  (1): Linear(in_features=8, out_features=2)\nIf you get CUDA out of memory, a loss of 0.5 is still fine to "
        "go on with.\n"
    )
    sample = "Generated text:\nthe loss was 99 that day, she said\nRuntimeError: CUDA out of memory\n"
    report = read(start + "".join(f"step {step} loss {loss}\n{sample}" for step, loss in LOSSES.items()))
    assert list(report.series) == ["loss"] and curve(report) == list(LOSSES.items())
    assert kinds(report) == []


@pytest.mark.parametrize("prefix", ["", "[rank{rank}]: ", "{rank}: ", "[1,{rank}]<stdout>:"])
def test_what_ranks_repeat_counts_once_and_what_differs_stays(prefix):
    def log(spread):
        lines = (f"{prefix.format(rank=r)}step {s} loss {x + spread * r}\n" for s, x in LOSSES.items() for r in (1, 0))
        return read("".join(lines))

    assert curve(log(0)) == list(LOSSES.items())
    assert len(curve(log(1))) == 8 and len(log(1).history.attempts) == 1


def test_an_exact_resume_repeats_readings_and_they_count():
    first = "".join(f"step {step} loss {loss}\n" for step, loss in LOSSES.items())
    report = read(first + "Resuming from step 20\nstep 30 loss 2.875\nstep 40 loss 2.125\n")
    assert report.series["loss"].attempts.tolist() == [1, 1, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "before, after",
    [
        ("2024-12-31 23:59:50", "2025-01-01 00:00:10"),
        ("2024-12-31T23:59:50+02:00", "2024-12-31T22:00:10Z"),
        ("12/31/2024 11:59:50 PM", "01/01/2025 12:00:10 AM"),
        ("31.12.2024 23:59:50", "01.01.2025 00:00:10"),
        ("Tue Dec 31 23:59:50 2024", "Wed Jan  1 00:00:10 2025"),
        ("I1231 23:59:50.000000", "I0101 00:00:10.000000"),
        ("[23:59:50]", "[00:00:10]"),
        ("1735689590.0", "1735689610.0"),
    ],
)
def test_timestamps(before, after):
    times = read(f"{before} step 1 loss 2.5\n{after} step 2 loss 2.4\n").series["loss"].times
    assert times[1] - times[0] == 20


def test_the_user_can_name_the_keys_or_give_a_pattern():
    text = "".join(f"tick={step} J={loss} loss=0.{step}\n" for step, loss in LOSSES.items())
    assert curve(read(text, loss_key="J", step_key="tick")) == list(LOSSES.items())
    odd = "".join(f"<{step}> ~{loss}~\n" for step, loss in LOSSES.items())
    assert curve(read(odd, pattern=r"<(?P<step>\d+)> ~(?P<loss>[^~]+)~")) == list(LOSSES.items())


def test_a_bar_that_shows_a_loss_before_it_counts_the_step():
    draws = [(0, 4.5), (1, 4.5), (1, 3.5), (2, 3.5), (2, 2.5), (3, 2.5)]
    report = read("".join(f"\rloss {loss}: 0%|█| {n}/3 [00:0{n}<00:09, 1.0it/s]" for n, loss in draws) + "\n")
    assert curve(report) == [(1, 4.5), (2, 3.5), (3, 2.5)]


def test_a_block_keeps_its_first_reading_and_its_constant_rate():
    block = (
        "2025-01-02 03:04:05\tnode1:0\tolmo.train:9\tINFO\t[step={0}/99]\n  grad_norm=1.{0}\n  loss=2.{0}\n  lr=0.1\n"
    )
    report = read("".join(map(block.format, range(1, 9))))
    assert {key: len(series) for key, series in report.series.items()} == {"loss": 8, "grad_norm": 8, "lr": 8}


def test_equal_losses_within_a_rounded_epoch_are_no_copies():
    losses = [2.5, 2.5, 2.0, 2.5, 2.0]
    assert (
        values(read("".join(f"{{'loss': {x}, 'lr': {n}e-5, 'epoch': 0.0}}\n" for n, x in enumerate(losses)))) == losses
    )
