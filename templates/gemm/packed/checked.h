// An index that a packed matrix holds, such as GPTQ's number of a row's group.

#include "check.h"

namespace inductor_rocm {

template <class T> DEVICE bool is_in_bounds(T index, T length) { return index >= -length && index < length; }

DEVICE void check_indices(bool are_in_bounds) {
  check(are_in_bounds, "an index of a packed weight is out of bounds\n");
}

// One that is out of bounds is reported apart from its use, so that all uses share one report.
template <class T> DEVICE T wrapped(T index, T length) {
  return !is_in_bounds(index, length) ? 0 : index < 0 ? index + length : index;
}

}  // namespace inductor_rocm
