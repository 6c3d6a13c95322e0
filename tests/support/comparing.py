"""Counts the calls that MYDEV_COMPARE holds to the CPU's results, from the import on."""

import collections

from torch_mydev._tools.porting import shadow

compared = collections.Counter()
_stock = shadow.Call.fault_in


def _counting(call, results):
    compared[call.op.partition("::")[2] + " backward" * (call.grad is not None)] += 1
    return _stock(call, results)


shadow.Call.fault_in = _counting
