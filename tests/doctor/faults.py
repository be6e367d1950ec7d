"""Faults that a test plants in Ray's workers, through their set-up hook."""


def drop_a_tensor():
    """The torch engine ticks one tensor off as received, and never copies it."""
    from verl_lite.rollout.torch_engine.engine import TorchEngine

    start = TorchEngine.start_weight_update

    async def start_with_a_decoy(self):
        await start(self)
        name = "model.layers.1.post_attention_layernorm.weight"
        self._awaited_weights[name] = self._awaited_weights[name].clone()

    TorchEngine.start_weight_update = start_with_a_decoy
