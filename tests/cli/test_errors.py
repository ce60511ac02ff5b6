import pytest

SMALL = ("dataset=synthetic", "dataset.synthetic_rows=2000")


def assert_refused(outcome, message):
    assert outcome.status == 1
    assert outcome.err.count("\n") == 1
    assert message in outcome.err


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("trainer.epocs=2", "unknown key 'trainer.epocs'; did you mean 'epochs'?"),
        ("+trainer.epocs=2", "unknown key 'trainer.epocs'"),
        ("traner.epochs=2", "did you mean 'trainer'?"),
        ("dataset.paht=x", "unknown key 'dataset.paht'"),
        ("trainer.precision=half", "trainer.precision must be one of"),
        ("~trainer.patience", "trainer.patience"),
        ("trainer.epochs.x=3", "trainer.epochs"),
        ("epochs=3", "'epochs' belongs in the group trainer"),
        ("trainer=3", "trainer"),
        ("trainer.epochs=two", "trainer.epochs"),
        ("trainer.epochs=0", "trainer.epochs must be a positive number, got 0"),
        ("trainer.batch_size=null", "trainer.batch_size"),
        ("trainer.accumulation_steps=-1", "trainer.accumulation_steps"),
        ("trainer.max_grad_norm=0", "trainer.max_grad_norm"),
        ("optimizer=lion", "choose from adagrad, adam, rowwise_adagrad, sgd"),
        ("optimizer.lr=nan", "optimizer.lr"),
        ("model.dropout=1", "model.dropout"),
        ("model.top_mlp=[8,0]", "model.top_mlp"),
        ("model.top_mlp=[[8]]", "model.top_mlp"),
        ("model.top_mlp=8", "model.top_mlp"),
        ("model.top_mlp={a:1}", "model.top_mlp"),
        ("model.cross_layers=2", "model.cross_layers is a setting of model=dcn_v2, and the model is dlrm"),
        ("model._target_=torch.nn.Linear", "model._target_ is a setting of model=custom"),
        ("model=custom", "model=custom needs model._target_"),
        ("trainer.patience=0", "trainer.patience"),
        ("trainer.warmup_steps=-1", "trainer.warmup_steps"),
        ("trainer.decay_fraction=2", "trainer.decay_fraction"),
        ("tables.dtype=int8", "tables.dtype must be one of float32"),
        ("tables.per_table.C1.mode=max", "leading '+'"),
        ("+tables.per_table.C1.mode=median", "tables.per_table.C1.mode must be one of sum, mean, max"),
        ("+tables.per_table.C1.mood=max", "mood"),
        ("dataset.valid_fraction=2", "dataset.valid_fraction"),
        ("device=tpu", "device must be"),
        ("device=cuda:99", "device is 'cuda:99'"),
        ("tables.sharding=rows", "tables.sharding must be one of auto, table"),
        ("+tables.per_table.C1.sharding=rows", "tables.per_table.C1.sharding must be one of"),
        ("checkpoint.every_steps=0", "checkpoint.every_steps"),
        ("checkpoint.keep=0", "checkpoint.keep"),
        ("resume=absent", "resume: 'absent' does not exist"),
        ("resume=.", "resume: '.' is neither a run's folder nor a checkpoint"),
        ("resume=", "resume must be a folder's path or null"),
        ("init_from=absent", "init_from: 'absent' does not exist"),
        ("seed=-1", "seed must be"),
        ("seed=${nowhere}", "seed"),
        ("seed=1,2", "--multirun"),
        ("output_dir=day=1", "cannot parse 'output_dir=day=1'"),
    ],
)
def test_a_bad_setting_is_named_before_any_work(command, monkeypatch, tmp_path, argument, message):
    monkeypatch.setattr("recsys.api.starting.prepare", lambda *_, **__: pytest.fail("the data was read"))
    assert_refused(command(argument), message)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dataset.path=absent.tsv"], "absent.tsv"),
        ([*SMALL, "+tables.per_table.C99.mode=max"], "tables.per_table.C99 names no table"),
        ([*SMALL, "tables.padding_idx=100000"], "padding_idx 100000 is outside"),
        ([*SMALL, "model.embedding_dim=10000000000"], "model.embedding_dim=10000000000"),
        ([*SMALL, "model.top_mlp=[2000000,2000000]"], "the tower does not fit: training it takes 64.0 TB"),
        ([*SMALL, f"model.top_mlp=[{2**62},{2**70}]"], "the tower does not fit"),
        (
            [
                *SMALL,
                "dataset.hashed=[C1]",
                "dataset.hash_rows=9000000",
                "model=dlrm_kaggle",
                "model.embedding_dim=100000",
                "device=cpu",  # On a GPU they would go to the host, and be refused there.
            ],
            "the tables and their optimizer state do not fit",
        ),
    ],
)
def test_a_setting_that_does_not_fit_the_data_leaves_no_run(command, tmp_path, arguments, message):
    assert_refused(command(*arguments), message)
    assert not list(tmp_path.iterdir())


def test_a_folder_in_use_is_left_alone(command, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert_refused(command(*SMALL, "output_dir=."), "never overwrites")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_divergence_stops_the_run_and_saves_no_model(command, device, tmp_path):
    outcome = command(*SMALL, f"device={device}", "optimizer.dense_lr=1e30", "output_dir=run")
    assert_refused(outcome, "diverged in epoch 1")
    assert [path.name for path in (tmp_path / "run").glob("[!.]*")] == ["config.yaml"]
