//! The `groupmm` command.

fn main() -> std::process::ExitCode {
    groupmm::cli::main(std::env::args_os()).into()
}
