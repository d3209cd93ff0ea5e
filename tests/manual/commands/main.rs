//! Reads the manual's shell commands from its pages, and tries them.
//!
//! A line of an `sh` block is run, in the profile of this test. Commands that install, test or time, and those that
//! stand within a sentence, are [checked](check) instead. `tests/stranger` runs the installation. A line that
//! [needs] more than this machine has is reported as ignored.

mod check;
mod needs;
mod run;

use std::path::Path;
use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Failed, Trial};
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
/// Code within a sentence is a command if it starts with one of these.
const STARTS: [&str; 4] = ["cargo ", "rankwire ", "tests/", ".ci/"];

fn main() -> ExitCode {
    let trials = rankwire_manual::PAGES.iter().flat_map(|page| trials(page)).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn trials(page: &str) -> Vec<Trial> {
    let text = std::fs::read_to_string(Path::new(ROOT).join(page)).unwrap();
    let (mut trials, mut in_shell, mut mentioned) = (Vec::new(), false, Vec::new());
    for event in Parser::new_ext(&text, Options::ENABLE_TABLES) {
        match event {
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) => in_shell = &*language == "sh",
            Event::End(TagEnd::CodeBlock) => in_shell = false,
            Event::Text(script) if in_shell && script.contains("#SBATCH") => {
                trials.push(needs::ignored(format!("{page}: the batch script"), "needs a Slurm cluster"));
            }
            Event::Text(block) if in_shell => {
                let block = block.replace("\\\n", "");
                let lines: Vec<_> = block.lines().filter(|line| !words(line).is_empty()).map(String::from).collect();
                for (place, line) in lines.iter().enumerate() {
                    match needs::missing(line) {
                        _ if check::is_enough(line) => mentioned.push(line.clone()),
                        None => trials.push(run::trial(page, &lines[..place], line)),
                        Some(why) => {
                            trials.push(needs::ignored(name(page, &words(line)), why));
                            mentioned.extend(line.starts_with("rankwire ").then(|| line.clone()));
                        }
                    }
                }
            }
            Event::Code(code) if STARTS.iter().any(|start| code.starts_with(start)) => mentioned.push(code.to_string()),
            _ => {}
        }
    }
    mentioned.sort_by_key(|line| words(line));
    mentioned.dedup_by_key(|line| words(line));
    trials.extend(mentioned.iter().map(|line| check::trial(page, words(line))));
    trials
}

fn words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap_or_else(|| panic!("the quotes of `{line}` do not match"))
}

fn name(page: &str, words: &[String]) -> String {
    format!("{page}: {}", words.join(" "))
}

/// The standard output of a command that must succeed.
fn output(command: &mut Command) -> Result<Vec<u8>, Failed> {
    let output = command.output()?;
    match output.status.success() {
        true => Ok(output.stdout),
        false => Err(format!("{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr)).into()),
    }
}
