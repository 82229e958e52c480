#include "tensorrt/creator.h"

trtar_creator* trtar_creator_create(const trtar_plugin_class* plugin_class, int32_t interface) {
  auto create = interface == 2 ? trtar::new_v2_creator : trtar::new_v3_creator;
  return reinterpret_cast<trtar_creator*>(create(*plugin_class));
}
