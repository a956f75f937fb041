"""The op on DTensors, sharded by batch, heads or sequence. Importing this registers its rules."""

from lfattn.ops.sharding.agreement import agreement
from lfattn.ops.sharding.rules import report_failure, report_refusal

__all__ = ["agreement", "report_failure", "report_refusal"]
