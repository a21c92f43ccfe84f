// An index that a packed matrix holds, such as GPTQ's number of a row's group.

#include "check.h"

namespace inductor_rocm {

template <class T> DEVICE T checked(T index, T length) {
  check(index >= -length && index < length, "an index of a packed weight is out of bounds\n");
  return index < 0 ? index + length : index;
}

}  // namespace inductor_rocm
