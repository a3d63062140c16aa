// The passes that fuse a program's steps. Each moves the actions of some steps into another.
#pragma once

#include "cpu/schedule.h"
#include "cpu/steps/actions.h"

namespace tarry::cpu {

void fuse_steps(StepList& list, const Schedule& schedule);

}  // namespace tarry::cpu
