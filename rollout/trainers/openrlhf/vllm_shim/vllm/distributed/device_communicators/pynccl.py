from rollout.trainers.openrlhf.broadcast import Broadcaster as PyNcclCommunicator

__all__ = ["PyNcclCommunicator"]
