#include "pjrt/transfers.h"

#include <cstring>

#include "hlo/translate.h"
#include "ir/expr.h"
#include "pjrt/rendezvous.h"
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

BufferRef shard_of(const BufferRef& whole, const Layout& layout, int64_t device) {
  if (!is_tiled(layout)) return whole;
  BufferRef shard = runtime::Zeros(layout.shard_type().bytes()).download();
  if (const Tile tile(*layout.sharding, device); !tile.is_empty())
    copy(shard->data(), tile.in_shard, whole->data(), tile.in_whole);
  return shard;
}

// On all the devices of a sharded array.
Layout replicated(const ir::Type& type, const Layout& like) {
  return {type, ir::Sharding::replicated(type, static_cast<int>(like.sharding->devices.size()))};
}

// The next program compares the copies of the input's shard. The upload would be too early: a
// loader's thread may be any number of programs ahead, and by a different number in each process.
void compare_copies(const Client& client, const DeviceBuffer& input) {
  if (input.own_checksum) client.checksums().add_shard(*input.layout.sharding, *input.own_checksum);
}

}  // namespace

Handle Transfers::send(const BufferRef& host, const ir::Type& type, int device) const {
  const auto made = client.plugin().call(abi::Client_BufferFromHostBuffer{
      .client = client.devices().client,
      .data = host->data(),
      .type = buffer_type(type.dtype),
      .dims = type.shape.data(),
      .num_dims = type.shape.size(),
      .host_buffer_semantics = abi::HostBufferSemantics::kImmutableUntilTransferCompletes,
      .device = client.device(device)});
  // While this holds it, nobody writes it. An error reaches whoever uses the shard.
  client.plugin().when_ready(made.done_with_host_buffer, [host](const auto&) {});
  return made.buffer;
}

BufferRef Transfers::upload(const BufferRef& host, const Layout& layout, int device) const {
  if (layout.sharding == nullptr)
    return adopt({{send(host, layout.type, device)}}, {&layout, 1}, device)[0];
  if (client.processes() > 1) client.checksums().add_whole(Checksums::of(*host));
  LoadedExecutable::Lists shards;
  for (int i = 0; i < client.own_devices(layout.sharding->devices.size()); ++i)
    shards.push_back(
        {send(shard_of(host, layout, client.first_own_device() + i), layout.shard_type(), i)});
  return adopt(shards, {&layout, 1}, 0)[0];
}

BufferRef Transfers::upload_own_shard(const BufferRef& shard, const Layout& layout) const {
  return std::make_shared<DeviceBuffer>(
      *this, layout, std::vector{send(shard, layout.shard_type(), 0)}, 0,
      layout.sharding->copies() > 1 ? std::optional(Checksums::of(*shard)) : std::nullopt);
}

BufferRef Transfers::download_own_shard(const BufferRef& buffer, const Layout& layout) const {
  const auto* const placed = dynamic_cast<const DeviceBuffer*>(buffer.get());
  if (placed != nullptr && placed->layout == layout)
    return fetch(placed->shards[0], layout.shard_type().bytes());
  return shard_of(runtime::on_host(buffer), layout, client.first_own_device());
}

const DeviceBuffer& Transfers::place(BufferRef& buffer, const Layout& layout, int device) const {
  static runtime::Counter& uploads = runtime::counter("PjrtUpload");
  if (dynamic_cast<const runtime::Zeros*>(buffer.get()) != nullptr &&
      layout.type.bytes() > kFewBytes)
    buffer = zeros(layout, device);
  const auto* placed = dynamic_cast<const DeviceBuffer*>(buffer.get());
  // Each process has its own such value, and the upload checks that they are equal.
  const bool joins_the_others = placed != nullptr && placed->layout.sharding == nullptr &&
                                layout.sharding != nullptr && client.processes() > 1;
  // A bitcast on the device need not keep every bit.
  if (placed == nullptr || placed->layout.type.dtype != layout.type.dtype || buffer->size() == 0 ||
      joins_the_others) {
    ++uploads;
    buffer = upload(runtime::on_host(buffer), layout, device);
    return DeviceBuffer::of(buffer);
  }
  const bool is_spread = placed->layout.sharding != nullptr;
  if (layout.sharding == nullptr && is_tiled(placed->layout)) {
    buffer = view(*placed, all_of(layout.type), replicated(layout.type, placed->layout), 0);
  } else if (!is_spread && (layout.sharding != nullptr || placed->first_device != device)) {
    buffer = copy_to(*placed, layout, device);
  }
  if (DeviceBuffer::of(buffer).layout != layout)
    buffer = view(DeviceBuffer::of(buffer), all_of(layout.type), layout, device);
  compare_copies(client, DeviceBuffer::of(buffer));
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
  compare_copies(client, buffer);
  const bool is_spread = layout.sharding != nullptr;
  const ir::Type word{ir::DType::I64, {}};
  ir::Builder builder;
  const ir::ValueId input = builder.add(ir::Prim::Input, {}, buffer.layout.type, {0});
  const ir::ValueId result = builder.view(
      input, region, shift ? builder.add(ir::Prim::Input, {}, word, {1}) : ir::kNoValue);
  BufferRef words;
  if (shift) {
    words = upload(runtime::copy_of(reinterpret_cast<const std::byte*>(&*shift), sizeof(int64_t)),
                   is_spread ? replicated(word, layout) : Layout{word}, device);
  }
  LoadedExecutable::Lists arguments;
  for (size_t i = 0; i < (is_spread ? buffer.shards.size() : 1); ++i) {
    arguments.push_back({buffer.shards[is_spread ? i : device - buffer.first_device]});
    if (shift) arguments.back().push_back(DeviceBuffer::of(words).shards[i]);
  }
  return compute(std::move(builder), result, layout, buffer.layout.sharding, arguments, device);
}

BufferRef Transfers::zeros(const Layout& layout, int device) const {
  ir::Builder builder;
  const ir::Expr zero(builder, builder.constant(layout.type.dtype, 0));
  const ir::ValueId result = zero.expand(layout.type.shape).id();
  const LoadedExecutable::Lists none(
      layout.sharding != nullptr ? client.own_devices(layout.sharding->devices.size()) : 1);
  return compute(std::move(builder), result, layout, nullptr, none, device);
}

BufferRef Transfers::compute(ir::Builder builder, ir::ValueId result, const Layout& layout,
                             const ir::Sharding* first, const LoadedExecutable::Lists& arguments,
                             int device) const {
  const int partitions =
      layout.sharding != nullptr ? static_cast<int>(layout.sharding->devices.size()) : 1;
  if (partitions > 1)
    result = builder.add(ir::Prim::Shard, {result}, layout.type, {layout.sharding->id});
  ir::Graph graph = std::move(builder).finish({result});
  if (partitions > 1) graph.placement = {partitions, {first}};
  const Source source(client, hlo::translate(graph, {.pads = true}).module);

  std::unique_lock lock(mutex_);
  const auto* const known = helpers_.find(source.stablehlo);
  const auto helper = known != nullptr ? *known : helpers_.insert(source.stablehlo, load(source));
  lock.unlock();

  if (!Rendezvous::is_needed(client, *helper)) {
    const LoadedExecutable::Started started = helper->start(arguments, {}, 1, device);
    for (Handle event : started.events)
      client.plugin().call_quietly(abi::Event_Destroy{.event = event});
    return adopt(started.results, {&layout, 1}, device)[0];
  }
  const Rendezvous others(client, helper);
  const LoadedExecutable::Started started = others.start(arguments, {}, 1, device);
  BufferRef output = adopt(started.results, {&layout, 1}, device)[0];
  Launch launch(client.plugin(), started.events, nullptr, false);
  others.wait_for(launch);
  launch.wait();
  return output;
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
  if (const ir::Type& type = buffer.layout.type; client.processes() > 1)
    return view(buffer, all_of(type), replicated(type, buffer.layout), 0)->download();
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
  // The processes may want different parts.
  if (is_tiled(buffer.layout) && client.processes() > 1) return nullptr;
  const int size = size_of(buffer.layout.type.dtype);
  if (static_cast<int64_t>(buffer.size()) - wanted <= kFewBytes || bytes.shape.back() % size != 0)
    return nullptr;
  ir::Strided region{bytes.shape, bytes.strides};
  for (int64_t& stride : region.strides) stride /= size;
  region.shape.back() /= size;
  region.strides.back() = 1;
  const ir::Type type{buffer.layout.type.dtype, region.shape};
  const Layout layout = is_tiled(buffer.layout) ? replicated(type, buffer.layout) : Layout{type};
  return view(buffer, region, layout, buffer.first_device, bytes.offset / size)->download();
}

}  // namespace tarry::pjrt
