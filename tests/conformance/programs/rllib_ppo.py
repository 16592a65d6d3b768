"""RLlib's PPO on CartPole, with a remote learner and three environment runners. `faulty` spoils their syncs."""

import json
import os
import sys

import ray
from losses import print_losses
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from sync_faults import FaultySync

assert ray.is_initialized(), "RLlib would start Ray with its defaults"
ray.cloudpickle.register_pickle_by_value(sys.modules["sync_faults"])
NUM_ITERATIONS = 10


class FaultyRunner(SingleAgentEnvRunner):
    sync = None

    def set_state(self, state):
        if COMPONENT_RL_MODULE in state and self.worker_index:
            sent = state[COMPONENT_RL_MODULE]
            sent = ray.get(sent) if isinstance(sent, ray.ObjectRef) else sent
            weights = {name: value.copy() for name, value in sent.get(DEFAULT_MODULE_ID, sent).items()}
            names = [name for name in weights if name.endswith("weight")]
            self.sync = self.sync or FaultySync(self.worker_index, names[-1:], names[1:3])
            weights = self.sync(weights)
            state = {key: value for key, value in state.items() if key != COMPONENT_RL_MODULE}
            if weights is not None:
                state[COMPONENT_RL_MODULE] = weights
        super().set_state(state)


config = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=3, env_runner_cls=FaultyRunner if "faulty" in sys.argv else None)
    .learners(num_learners=1)
    .training(train_batch_size_per_learner=192, minibatch_size=96, num_epochs=2, shuffle_batch_per_epoch=False)
    .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[32, 32, 32]))
    .debugging(seed=0)
)
algorithm = config.build_algo()
print_losses([algorithm.train()["learners"][DEFAULT_MODULE_ID]["total_loss"] for _ in range(NUM_ITERATIONS)])
pids = algorithm.env_runner_group.foreach_env_runner(lambda _: os.getpid(), local_env_runner=False)
print("workers:", json.dumps(pids))
algorithm.stop()
