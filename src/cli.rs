mod hash_password;
mod serve;
mod ztoc;

use std::process::ExitCode;

use clap::Parser;

/// A pull-through registry proxy that builds SOCI indexes on first request, so that any image starts lazily.
#[derive(Parser)]
#[command(name = "soci-proxy", version)]
enum Command {
    /// Run the proxy
    Serve(Box<serve::Arguments>),
    /// Build the zTOC of a layer file
    Ztoc(ztoc::Arguments),
    /// Read a password from standard input, and print its password_hash
    HashPassword,
}

/// Runs the `soci-proxy` command with this process's arguments.
pub fn run() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Serve(arguments) => serve::run(*arguments),
        Command::Ztoc(arguments) => ztoc::run(&arguments),
        Command::HashPassword => hash_password::run(),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
