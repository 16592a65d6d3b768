"""What the actors of `verl_grpo.py` import: verl's own worker, and its adapter for our rollout server."""

import ray
import rollout_server
import torch
from module_faults import Fault
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout import base


class ServerAdapter(base.BaseRollout):
    async def resume(self, tags):
        pass

    async def release(self):
        pass

    async def update_weights(self, weights, **options):
        # Each rank takes part in gathering them.
        weights = [(name, weight.detach()) for name, weight in weights]
        if torch.distributed.get_rank() == 0:
            await ray.get_actor(rollout_server.NAME).load_weights.remote(weights)


base._ROLLOUT_REGISTRY["transformers", "async"] = f"{__name__}.ServerAdapter"


class PlantingWorker(ActorRolloutRefWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def plant(self, text):
        fault = Fault(text)
        fault.plant(self.actor.engine.module)
        train_batch = self.actor.train_batch
        steps = iter(range(10**6))

        def train_with_fault(data):
            fault.begin_step(next(steps))
            return train_batch(data)

        self.actor.train_batch = train_with_fault
