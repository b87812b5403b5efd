//! The `hash-password` command, which prints a bcrypt hash for a client's `password_hash`.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};

/// bcrypt ignores everything after a password's first 72 bytes.
const LONGEST: usize = 72;

pub fn run() -> Result<()> {
    let mut line = String::new();
    if io::stdin().is_terminal() {
        eprint!("Password: ");
        line = console::Term::stderr().read_secure_line()?;
    } else {
        io::stdin().read_line(&mut line)?;
    }
    let password = line.trim_end_matches(['\r', '\n']);
    ensure!((1..=LONGEST).contains(&password.len()), "give a password of 1 to {LONGEST} bytes on standard input");
    Ok(writeln!(io::stdout(), "{}", bcrypt::hash(password, bcrypt::DEFAULT_COST)?)?)
}
