// A c10d back end with NCCL's or HCCL's conventions, as read in torch's and torch_npu's source. gloo moves the data.
#include <pybind11/chrono.h>
#include <torch/csrc/autograd/engine.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "device.h"

namespace py = pybind11;
using namespace c10d;
using WorkPtr = c10::intrusive_ptr<Work>;
using TensorLists = std::vector<Tensors>;
// Starts an operation on gloo, with copies of its inputs and of its outputs.
using Start = std::function<WorkPtr(Backend&, Tensors&, Tensors&)>;

// What a kernel does whose peer is gone, or has launched another one.
[[noreturn]] static void spin() {
  while (true) std::this_thread::sleep_for(std::chrono::hours(1));
}

struct DeviceWork : Work {
  std::shared_ptr<Transfer> transfer;
  bool is_barrier;

  DeviceWork(std::shared_ptr<Transfer> transfer, bool is_barrier) : transfer(transfer), is_barrier(is_barrier) {}

  bool isCompleted() override { return transfer->has_finished(); }

  bool wait(std::chrono::milliseconds) override {
    the_device->order_after(transfer);
    if (is_barrier) the_device->compute.synchronize();
    return true;
  }

  // It is done at once. A wait for it can't be seen on a CPU, so DDP's is placed at the end of the backward pass.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (torch::autograd::get_current_graph_task_id() != -1)
      torch::autograd::Engine::get_default_engine().queue_callback([own = transfer] { the_device->order_after(own); });
    else
      the_device->order_after(transfer);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
    future->markCompleted(c10::IValue(transfer->outputs));
    return future;
  }
};

struct Communicator {
  c10::intrusive_ptr<Backend> gloo;
  Stream stream{1 << 20};
};

struct Operation {
  // Equal on all ranks, or else the collective never ends. None for a send or a receive.
  std::optional<int64_t> signature;
  Tensors inputs, outputs;
  Start start;
};

class DeviceBackend : public Backend {
 public:
  DeviceBackend(c10::intrusive_ptr<Store> store, int rank, int size, std::chrono::milliseconds timeout, bool is_hccl)
      : Backend(rank, size), store_(store), timeout_(timeout), is_hccl_(is_hccl) {}

  const std::string getBackendName() const override { return "double"; }
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }

  WorkPtr endCoalescing() override {
    auto operations = *std::exchange(batch_, std::nullopt);
    return c10::make_intrusive<DeviceWork>(enqueue(whole_group(), operations), false);
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    int to = batch_ ? peer : peer > getRank();
    return transfer(peer, {{}, tensors, {}, [to](auto& gloo, auto& in, auto&) { return gloo.send(in, to, 0); }});
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    int from = batch_ ? peer : peer > getRank();
    return transfer(peer, {{}, {}, tensors, [from](auto& gloo, auto&, auto& out) { return gloo.recv(out, from, 0); }});
  }

  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& o) override {
    return run(1, o, {}, tensors, [o](auto& gloo, auto&, auto& out) { return gloo.allreduce(out, o); });
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const AllreduceCoalescedOptions& o) override {
    return run(2, o, {}, tensors, [o](auto& gloo, auto&, auto& out) { return gloo.allreduce_coalesced(out, o); });
  }

  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& o) override {
    return run(3, o, {}, tensors, [o](auto& gloo, auto&, auto& out) { return gloo.broadcast(out, o); });
  }

  WorkPtr reduce(Tensors& tensors, const ReduceOptions& o) override {
    return run(4, o, {}, tensors, [o](auto& gloo, auto&, auto& out) { return gloo.reduce(out, o); });
  }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const AllgatherOptions& o) override {
    return run(5, o, inputs, outputs[0], [o](auto& gloo, auto& in, auto& out) {
      TensorLists lists{out};
      return gloo.allgather(lists, in, o);
    });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const AllgatherOptions& o) override {
    return run(5, o, {input}, {output}, [o](auto& gloo, auto& in, auto& out) {
      auto flat_out = out[0].view(-1), flat_in = in[0].view(-1);
      return gloo._allgather_base(flat_out, flat_in, o);
    });
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const AllgatherOptions& o) override {
    return run(6, o, inputs, outputs,
               [o](auto& gloo, auto& in, auto& out) { return gloo.allgather_into_tensor_coalesced(out, in, o); });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const ReduceScatterOptions& o) override {
    return run(7, o, {input}, {output},
               [o](auto& gloo, auto& in, auto& out) { return gloo._reduce_scatter_base(out[0], in[0], o); });
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const ReduceScatterOptions& o) override {
    return run(8, o, inputs, outputs,
               [o](auto& gloo, auto& in, auto& out) { return gloo.reduce_scatter_tensor_coalesced(out, in, o); });
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const GatherOptions& o) override {
    Start start = [o](auto& gloo, auto& in, auto& out) {
      TensorLists lists(!out.empty(), out);
      return gloo.gather(lists, in, o);
    };
    return collective({signature_of(9, inputs), inputs, outputs.empty() ? Tensors{} : outputs[0], start}, o.asyncOp);
  }

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const ScatterOptions& o) override {
    return run(10, o, inputs.empty() ? Tensors{} : inputs[0], outputs, [o](auto& gloo, auto& in, auto& out) {
      TensorLists lists(!in.empty(), in);
      return gloo.scatter(out, lists, o);
    });
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits, const AllToAllOptions& o) override {
    Start start = [=](auto& gloo, auto& in, auto& out) mutable {
      return gloo.alltoall_base(out[0], in[0], output_splits, input_splits, o);
    };
    return collective({signature_of(11, {}), {input}, {output}, start}, o.asyncOp);
  }

  // NCCL's blocks inside the operator, and HCCL's in `wait`.
  WorkPtr barrier(const BarrierOptions& o) override {
    Operation operation{signature_of(12, {}), {}, {}, [](auto& gloo, auto&, auto&) { return gloo.barrier(); }};
    auto work = c10::make_intrusive<DeviceWork>(enqueue(whole_group(), {operation}), true);
    if (o.asyncOp || is_hccl_) return work;
    work->wait(kNoTimeout);
    return nullptr;
  }

 private:
  static int64_t signature_of(int64_t code, const Tensors& tensors) {
    for (auto& tensor : tensors) code += 16 * tensor.nbytes();
    return code;
  }

  template <typename Options>
  WorkPtr run(int code, const Options& options, Tensors inputs, Tensors outputs, Start start) {
    return collective({signature_of(code, outputs), inputs, outputs, start}, options.asyncOp);
  }

  // NCCL puts a synchronous call on the caller's stream, and returns no work.
  WorkPtr collective(Operation operation, bool is_async) {
    if (batch_) return add_to_batch(operation);
    auto work = c10::make_intrusive<DeviceWork>(enqueue(whole_group(), {operation}), false);
    if (is_async || is_hccl_) return work;
    work->wait(kNoTimeout);
    return nullptr;
  }

  // Outside a batch, each pair of ranks has a communicator of its own.
  WorkPtr transfer(int peer, Operation operation) {
    if (batch_) return add_to_batch(operation);
    auto [low, high] = std::minmax({getRank(), peer});
    auto& pair = communicator(c10::str(low, ":", high), getRank() == high, 2);
    return c10::make_intrusive<DeviceWork>(enqueue(pair, {operation}), false);
  }

  WorkPtr add_to_batch(Operation operation) {
    batch_->push_back(operation);
    return nullptr;
  }

  Communicator& whole_group() { return communicator("all", getRank(), getSize()); }

  // Its first call blocks until all members have made theirs.
  Communicator& communicator(const std::string& key, int rank, int size) {
    py::gil_scoped_acquire gil;
    if (!communicators_.contains(key)) {
      auto module = py::module::import("torch.distributed");
      auto store = module.attr("PrefixStore")(key, store_);
      auto gloo = module.attr("ProcessGroupGloo")(store, rank, size, timeout_).cast<c10::intrusive_ptr<Backend>>();
      communicators_[key] = new Communicator{gloo};
    }
    return *communicators_[key];
  }

  std::shared_ptr<Transfer> enqueue(Communicator& communicator, std::vector<Operation> operations) {
    auto transfer = std::make_shared<Transfer>();
    for (auto& operation : operations) {
      the_device->before_use(operation.inputs);
      the_device->before_use(operation.outputs);
      InsideDouble inside;
      at::AutoDispatchBelowADInplaceOrView no_autograd;
      c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
      for (auto& input : operation.inputs) input = input.clone(at::MemoryFormat::Contiguous);
      for (auto& output : operation.outputs) {
        transfer->outputs.push_back(output);
        output = output.clone(at::MemoryFormat::Contiguous);
        transfer->results.push_back(output);
      }
    }
    // A communicator's stream waits for all that the compute stream has been given so far.
    auto launched = the_device->compute.launch([] {});
    transfer->number = communicator.stream.launch([&communicator, operations, launched]() mutable {
      the_device->compute.wait_for(launched);
      try {
        carry_out(*communicator.gloo, operations);
      } catch (const std::exception&) {
        spin();
      }
    });
    transfer->stream = &communicator.stream;
    transfer->deadline = Clock::now() + timeout_;
    the_device->add(transfer);
    return transfer;
  }

  static void carry_out(Backend& gloo, std::vector<Operation>& operations) {
    c10::InferenceMode any_tensor;
    std::vector<WorkPtr> works;
    for (auto& operation : operations) {
      if (operation.signature) {
        Tensors extremes{at::tensor({*operation.signature, -*operation.signature})};
        AllreduceOptions highest;
        highest.reduceOp = ReduceOp::MAX;
        gloo.allreduce(extremes, highest)->wait();
        if (extremes[0].sum().item<int64_t>()) spin();
      }
      works.push_back(operation.start(gloo, operation.inputs, operation.outputs));
    }
    for (auto& work : works) work->wait();
  }

  c10::intrusive_ptr<Store> store_;
  std::chrono::milliseconds timeout_;
  bool is_hccl_;
  std::map<std::string, Communicator*> communicators_;
  std::optional<std::vector<Operation>> batch_;
};

static void start_device(size_t depth) {
  the_device = new Device(depth);
  auto before = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    the_device->before_operator(call);
    return nullptr;
  };
  at::addGlobalCallback(at::RecordFunctionCallback(before).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

// Calls `read` when the stream gets there. It sees what the tensor holds then, whether or not a transfer is due.
static void launch_read(const at::Tensor& tensor, py::function read) {
  if (!the_device->will_write(tensor)) {
    InsideDouble inside;
    read();
    if (!the_device->compute.is_idle()) the_device->compute.launch([] {});
    return;
  }
  the_device->compute.launch([handle = read.release()] {
    py::gil_scoped_acquire gil;
    py::reinterpret_steal<py::function>(handle)();
  });
}

PYBIND11_MODULE(device_double_backend, module) {
  module.def("start_device", start_device);
  module.def("launch", [] { the_device->compute.launch([] {}); });
  module.def("launch_read", launch_read);
  module.def("synchronize", [] { the_device->compute.synchronize(); });
  module.def("make_backend", [](c10::intrusive_ptr<Store> store, int rank, int size, double timeout_s, bool is_hccl) {
    auto timeout = std::chrono::milliseconds(int64_t(1000 * timeout_s));
    return c10::intrusive_ptr<Backend>(c10::make_intrusive<DeviceBackend>(store, rank, size, timeout, is_hccl));
  });
  py::class_<Event>(module, "Event")
      .def(py::init())
      .def("query", &Event::query)
      .def("synchronize", &Event::synchronize)
      .def("elapsed_time", &Event::elapsed_time);
}
