/// glibc's allocator strands freed chunks in the arenas of other threads: hundreds of MiB of them.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    soci_proxy::run()
}
