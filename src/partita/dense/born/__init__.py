"""The Born rule for a plan: integrals of its squared modulus, and samples, without forming its square."""

from partita.dense.born.marginal import log_marginal, log_partition
from partita.dense.born.network import Network
from partita.dense.born.sampling import draws

__all__ = ["Network", "draws", "log_marginal", "log_partition"]
