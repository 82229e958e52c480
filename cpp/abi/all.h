// bindgen's input.
#pragma once

#include "host.h"
#include "launch.h"
#include "tensorrt.h"
