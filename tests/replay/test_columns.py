import pytest

from autoguard.record.format import InputError


def table(header):
    """Two rows, in which no two columns are equal."""
    width = range(1, header.count(",") + 2)
    return f"{header}\n{','.join(map(str, width))}\n{','.join(str(n * 10) for n in width)}\n"


@pytest.mark.parametrize(
    ("field", "expected", "others"),
    [
        ("loss", "train_loss_step", "train_loss_epoch,val_loss_step"),
        ("loss", "loss", "loss_q0,lg_loss_scale,aux_loss"),
        ("loss", "Loss/train", "Loss/test"),
        ("loss", "total_loss", "box_loss,cls_loss"),
        ("loss", "actor/pg_loss", "loss_scale"),
        ("loss", "aux_loss", "cost,batch_cost"),
        ("loss", "TrainingLoss", "ValidationLoss"),
        ("loss", "test run - loss", "test run - loss__MIN,test run - loss__MAX"),
        ("loss", "lr=0.001 - loss", "lr=0.001 - loss__MIN"),
        ("grad_norm", "grad_2_norm_step", "loss,grad_2_norm_epoch,param_norm"),
        ("grad_norm", "grad_2.0_norm_total", "loss,grad_2.0_norm/fc,grad_2.0_norm/fc.bias"),
        ("grad_norm", "gnorm", "loss,max_grad_norm"),
        ("grad_norm", "Gradient Norm", "accuracy"),
        ("lr", "lr-AdamW", "loss,lr-AdamW-momentum,lr-AdamW-weight_decay"),
        ("lr", "train/learning_rate", "loss,alright"),
        ("step", "trainer/global_step", "loss,_step,epoch"),
        ("step", "current_steps", "loss,total_steps"),
        ("step", "epoch", "loss,step_time"),
    ],
)
def test_usual_names(read, field, expected, others):
    assert read(table(f"{others},{expected}")).columns[field] == expected


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("step,d_loss,g_loss", "loss: 'd_loss', 'g_loss'; choose one with --loss"),
        ("step,loss,train_loss", "'loss', 'train_loss'"),
        ("step,loss,loss", "'loss', 'loss#3'"),
        ("Step,a - loss,a - loss__MIN,b - loss", "'a - loss', 'b - loss'; choose"),
        ("loss,d_grad_norm,g_grad_norm", "'d_grad_norm', 'g_grad_norm'; choose .* --grad-norm"),
        ("Wall time,Step,Value", "--loss .*'Wall time', 'Step', 'Value'"),
        ("step,val_loss", "--loss .*'val_loss'"),
    ],
)
def test_an_ambiguous_file_names_the_candidates_and_the_flag(read, header, message):
    with pytest.raises(InputError, match=message):
        read(table(header))


def test_flags_override_the_names(read):
    history = read(table("step,t,loss,Value,grad_norm"), step="t", loss="value", grad_norm="none")
    assert history.columns == {"step": "t", "loss": "Value"}


def test_a_flag_that_names_no_column_lists_them(read):
    with pytest.raises(InputError, match=r"--lr 'rate' is not a column.*'step', 'loss'"):
        read(table("step,loss"), lr="rate")


def test_the_other_columns_follow_the_chosen_run(read):
    history = read(table("Step,a - loss,a - grad_norm,b - loss,b - grad_norm"), loss="b - loss")
    assert history.columns["grad_norm"] == "b - grad_norm"


def test_copies_text_and_empty_columns_are_no_rivals(read):
    history = read("step,loss,train_loss,train/loss,lr\n1,2,2,mse,\n2,1,1,mse,\n")
    assert history.columns == {"step": "step", "loss": "loss"}


def test_several_learning_rates_get_a_note(read):
    history = read(table("step,loss,lr-Adam/pg1,lr-Adam/pg2"))
    assert history.columns["lr"] == "lr-Adam/pg1"
    assert "'lr-Adam/pg2'" in history.notes[0]
