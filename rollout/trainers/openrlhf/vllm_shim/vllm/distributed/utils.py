from rollout.trainers.openrlhf.broadcast import Rendezvous as StatelessProcessGroup

__all__ = ["StatelessProcessGroup"]
