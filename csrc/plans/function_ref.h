#pragma once

namespace cpuops {

// Borrows a callable for the length of a call. Unlike std::function, it never allocates.
template <class Signature>
class FunctionRef;

template <class... Arguments>
class FunctionRef<void(Arguments...)> {
 public:
  template <class Callable>
  FunctionRef(const Callable& callable)
      : callable_(&callable), call_([](const void* held, Arguments... arguments) {
          (*static_cast<const Callable*>(held))(arguments...);
        }) {}

  void operator()(Arguments... arguments) const { call_(callable_, arguments...); }

 private:
  const void* callable_;
  void (*call_)(const void*, Arguments...);
};

}  // namespace cpuops
