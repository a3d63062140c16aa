// ATen's grid_sample goes through every channel for each pixel, and gives each image one thread. So
// a large image is recorded as several, each with a few of its channels, which stay in the cache.
#pragma once

namespace tarry::aten {

void register_grid_sampling();

}  // namespace tarry::aten
