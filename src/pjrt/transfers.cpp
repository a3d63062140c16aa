#include "pjrt/transfers.h"

#include <cstring>

#include "hlo/translate.h"
#include "ir/builder.h"
#include "runtime/metrics.h"

namespace tarry::pjrt {
namespace {

using abi::Handle;
using runtime::BufferRef;

// Moving this much more than was asked for is quicker than compiling a program that picks it.
constexpr int64_t kFewBytes = 64 << 10;

abi::Buffer_Type buffer_type(ir::DType dtype) {
  using enum abi::Buffer_Type;
  constexpr std::array kTypes{PRED, U8, S8, S16, S32, S64, F16, BF16, F32, F64};
  return kTypes.at(static_cast<size_t>(dtype));
}

// Two views of one shape, whose last dimension is adjacent bytes.
void copy(std::byte* to, const ir::Strided& target, const std::byte* from,
          const ir::Strided& source, size_t dim = 0) {
  const int64_t extent = source.shape[dim];
  const bool ends_in_a_run = dim + 2 == source.shape.size() &&
                             source.strides[dim] == source.shape.back() &&
                             target.strides[dim] == source.shape.back();
  if (dim + 1 == source.shape.size() || ends_in_a_run) {
    std::memcpy(to + target.offset, from + source.offset, extent * source.strides[dim]);
    return;
  }
  for (int64_t i = 0; i < extent; ++i)
    copy(to + i * target.strides[dim], target, from + i * source.strides[dim], source, dim + 1);
}

// The bytes of a device's tile, without its padding: within the whole array, and within its shard.
struct Tile {
  Tile(const ir::Sharding& sharding, int64_t device) {
    const auto in_bytes = [&](ir::Dims shape) {
      shape.push_back(size_of(sharding.type.dtype));
      return ir::Strided{shape, ir::row_major_strides(shape)};
    };
    in_whole = in_bytes(sharding.type.shape);
    in_shard = in_bytes(sharding.tile_shape());
    const ir::Dims position = sharding.tile_of(device);
    for (size_t d = 0; d < position.size(); ++d) {
      const int64_t start = std::min(position[d] * in_shard.shape[d], in_whole.shape[d]);
      in_whole.offset += start * in_whole.strides[d];
      in_whole.shape[d] = in_shard.shape[d] =
          std::min(in_shard.shape[d], in_whole.shape[d] - start);
    }
  }

  bool is_empty() const { return ir::product(in_whole.shape) == 0; }

  ir::Strided in_whole;
  ir::Strided in_shard;
};

bool is_tiled(const Layout& layout) {
  return layout.sharding != nullptr && !layout.sharding->is_replicated();
}

ir::Strided all_of(const ir::Type& type) { return {type.shape, ir::row_major_strides(type.shape)}; }

void count_download(size_t bytes) {
  static runtime::Counter& total = runtime::counter("PjrtDownloadBytes");
  total += static_cast<int64_t>(bytes);
}

}  // namespace

BufferRef Transfers::upload(const BufferRef& host, const Layout& layout, int device) const {
  const ir::Type type = layout.shard_type();
  const int first = layout.sharding != nullptr ? 0 : device;
  const int64_t count = layout.sharding != nullptr ? std::ssize(layout.sharding->devices) : 1;
  std::vector<Handle> shards;
  for (int64_t i = 0; i < count; ++i) {
    BufferRef part = host;
    if (is_tiled(layout)) {
      part = runtime::allocate(type.bytes());
      std::memset(part->data(), 0, part->size());
      if (const Tile tile(*layout.sharding, i); !tile.is_empty())
        copy(part->data(), tile.in_shard, host->data(), tile.in_whole);
    }
    const auto made = client.plugin().call(abi::Client_BufferFromHostBuffer{
        .client = client.devices().client,
        .data = part->data(),
        .type = buffer_type(type.dtype),
        .dims = type.shape.data(),
        .num_dims = type.shape.size(),
        .host_buffer_semantics = abi::HostBufferSemantics::kImmutableUntilTransferCompletes,
        .device = client.device(first + i)});
    shards.push_back(made.buffer);
    // While this holds it, nobody writes it. An error reaches whoever uses the shard.
    client.plugin().when_ready(made.done_with_host_buffer, [part](const auto&) {});
  }
  return std::make_shared<DeviceBuffer>(*this, layout, std::move(shards), first);
}

const DeviceBuffer& Transfers::place(BufferRef& buffer, const Layout& layout, int device) const {
  static runtime::Counter& uploads = runtime::counter("PjrtUpload");
  const auto* placed = dynamic_cast<const DeviceBuffer*>(buffer.get());
  // A bitcast on the device need not keep every bit.
  if (placed == nullptr || placed->layout.type.dtype != layout.type.dtype || buffer->size() == 0) {
    ++uploads;
    buffer = upload(runtime::on_host(buffer), layout, device);
    return DeviceBuffer::of(buffer);
  }
  const bool is_spread = placed->layout.sharding != nullptr;
  if (layout.sharding == nullptr && is_tiled(placed->layout)) {
    buffer = view(*placed, all_of(layout.type),
                  {layout.type,
                   ir::Sharding::replicated(layout.type, static_cast<int>(placed->shards.size()))},
                  0);
  } else if (!is_spread && (layout.sharding != nullptr || placed->first_device != device)) {
    buffer = copy_to(*placed, layout, device);
  }
  if (DeviceBuffer::of(buffer).layout != layout)
    buffer = view(DeviceBuffer::of(buffer), all_of(layout.type), layout, device);
  return DeviceBuffer::of(buffer);
}

// From one device to `device`, or to all those of the layout's sharding.
BufferRef Transfers::copy_to(const DeviceBuffer& buffer, const Layout& layout, int device) const {
  const auto to = [&](Handle shard, int target) {
    return client.plugin()
        .call(abi::Buffer_CopyToDevice{{}, shard, client.device(target)})
        .dst_buffer;
  };
  if (layout.sharding == nullptr)
    return std::make_shared<DeviceBuffer>(*this, buffer.layout,
                                          std::vector{to(buffer.shards[0], device)}, device);
  // A plugin does not copy to the device that has it, so that copy comes from the next.
  const int count = static_cast<int>(layout.sharding->devices.size());
  std::vector<Handle> shards(count);
  for (int i = 0; i < count; ++i) {
    if (i != buffer.first_device) shards[i] = to(buffer.shards[0], i);
  }
  shards.at(buffer.first_device) =
      to(shards[(buffer.first_device + 1) % count], buffer.first_device);
  const ir::Type& type = buffer.layout.type;
  return std::make_shared<DeviceBuffer>(*this, Layout{type, ir::Sharding::replicated(type, count)},
                                        std::move(shards), 0);
}

BufferRef Transfers::view(const DeviceBuffer& buffer, const ir::Strided& region,
                          const Layout& layout, int device, std::optional<int64_t> shift) const {
  const int partitions = layout.sharding != nullptr ? static_cast<int>(buffer.shards.size()) : 1;
  const ir::Type word{ir::DType::I64, {}};
  ir::Builder builder;
  const ir::ValueId input = builder.add(ir::Prim::Input, {}, buffer.layout.type, {0});
  ir::ValueId result = builder.view(
      input, region, shift ? builder.add(ir::Prim::Input, {}, word, {1}) : ir::kNoValue);
  if (partitions > 1)
    result = builder.add(ir::Prim::Shard, {result}, layout.type, {layout.sharding->id});
  ir::Graph graph = std::move(builder).finish({result});
  if (partitions > 1) graph.placement = {partitions, {buffer.layout.sharding}};
  const Source source(client, hlo::translate(graph, {.pads = true}).module);

  std::unique_lock lock(mutex_);
  const auto* const known = helpers_.find(source.stablehlo);
  const auto helper = known != nullptr ? *known : helpers_.insert(source.stablehlo, load(source));
  lock.unlock();

  BufferRef words;
  if (shift) {
    words = upload(runtime::copy_of(reinterpret_cast<const std::byte*>(&*shift), sizeof(int64_t)),
                   {word, partitions > 1 ? ir::Sharding::replicated(word, partitions) : nullptr},
                   device);
  }
  LoadedExecutable::Lists arguments;
  for (int i = 0; i < partitions; ++i) {
    arguments.push_back({buffer.shards[partitions > 1 ? i : device - buffer.first_device]});
    if (shift) arguments.back().push_back(DeviceBuffer::of(words).shards[i]);
  }
  const LoadedExecutable::Started started = helper->start(arguments, {}, 1, device);
  for (Handle event : started.events)
    client.plugin().call_quietly(abi::Event_Destroy{.event = event});
  return adopt(started.results, {&layout, 1}, device)[0];
}

std::vector<BufferRef> Transfers::adopt(const LoadedExecutable::Lists& results,
                                        std::span<const Layout> layouts, int device) const {
  std::vector<BufferRef> buffers;
  for (const Layout& layout : layouts) {
    std::vector<Handle> shards;
    for (const std::vector<Handle>& list : results) shards.push_back(list[buffers.size()]);
    buffers.push_back(std::make_shared<DeviceBuffer>(*this, layout, std::move(shards),
                                                     layout.sharding != nullptr ? 0 : device));
  }
  return buffers;
}

BufferRef Transfers::fetch(Handle shard, size_t bytes) const {
  BufferRef host = runtime::allocate(bytes);
  const Plugin& plugin = client.plugin();
  if (bytes > 0)
    plugin.await(
        plugin.call(abi::Buffer_ToHostBuffer{.src = shard, .dst = host->data(), .dst_size = bytes})
            .event);
  count_download(bytes);
  return host;
}

BufferRef Transfers::download(const DeviceBuffer& buffer) const {
  if (!is_tiled(buffer.layout)) return fetch(buffer.shards[0], buffer.size());
  const ir::Sharding& sharding = *buffer.layout.sharding;
  BufferRef host = runtime::allocate(buffer.size());
  for (size_t i = 0; i < sharding.devices.size(); i += sharding.copies()) {
    const Tile tile(sharding, sharding.devices[i]);
    if (tile.is_empty()) continue;
    const BufferRef shard =
        fetch(buffer.shards[sharding.devices[i]], buffer.layout.shard_type().bytes());
    copy(host->data(), tile.in_whole, shard->data(), tile.in_shard);
  }
  return host;
}

BufferRef Transfers::download_part(const DeviceBuffer& buffer, const ir::Strided& bytes) const {
  const Plugin& plugin = client.plugin();
  const int64_t wanted = ir::product(bytes.shape);
  // A TPU's memory is in tiles, which a raw copy would not undo.
  const std::string& platform = client.devices().platform;
  const bool is_row_major = (platform == "cpu" || platform == "cuda") && !is_tiled(buffer.layout);
  if (is_row_major && plugin.has(abi::Function::Buffer_CopyRawToHost) &&
      bytes.span() - wanted <= kFewBytes) {
    BufferRef span = runtime::allocate(bytes.span());
    plugin.await(plugin
                     .call(abi::Buffer_CopyRawToHost{
                         {}, buffer.shards[0], span->data(), bytes.offset, bytes.span()})
                     .event);
    count_download(span->size());
    if (bytes.is_contiguous()) return span;
    BufferRef packed = runtime::allocate(wanted);
    copy(packed->data(), {bytes.shape, ir::row_major_strides(bytes.shape)}, span->data(),
         {bytes.shape, bytes.strides});
    return packed;
  }
  const int size = size_of(buffer.layout.type.dtype);
  if (static_cast<int64_t>(buffer.size()) - wanted <= kFewBytes || bytes.shape.back() % size != 0)
    return nullptr;
  ir::Strided region{bytes.shape, bytes.strides};
  for (int64_t& stride : region.strides) stride /= size;
  region.shape.back() /= size;
  region.strides.back() = 1;
  const ir::Type type{buffer.layout.type.dtype, region.shape};
  const Layout layout{type,
                      is_tiled(buffer.layout)
                          ? ir::Sharding::replicated(type, static_cast<int>(buffer.shards.size()))
                          : nullptr};
  return view(buffer, region, layout, buffer.first_device, bytes.offset / size)->download();
}

}  // namespace tarry::pjrt
