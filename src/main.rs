fn main() -> std::process::ExitCode {
    soci_proxy::run()
}
