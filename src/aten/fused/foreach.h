#pragma once

namespace tarry::aten {

void register_foreach();

}  // namespace tarry::aten
