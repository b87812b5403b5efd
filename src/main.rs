//! The entry point of the `soci-proxy` binary.

/// mimalloc replaces glibc's allocator, which strands hundreds of MiB of freed chunks in the arenas of other threads.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    soci_proxy::run()
}
