from tests.layers.test_unpooled import replay_steps, step_on_every_sharding


def test_every_sharding(worlds, device):
    worlds(2).run(step_on_every_sharding, device)


def test_a_graph_holds_the_step(worlds, gpu):
    worlds(1, "nccl").run(replay_steps, True)
