//! Checks a command without running it: its program takes its flags, and the targets and paths that it names exist.

use std::path::Path;
use std::process::Command;

use libtest_mimic::{Failed, Trial};
use serde_json::Value;

use crate::{ROOT, name, output, run, words};

/// Whether the line installs, tests or times, or makes a build that only `tests/run-mpi` or a GPU can use.
pub fn is_enough(line: &str) -> bool {
    let starts = [
        "cargo install",
        "sudo apt install",
        "cargo test",
        "cargo bench",
        "rankwire bench",
        "tests/",
        ".ci/",
        "crates/",
    ];
    let command = command(&words(line)).join(" ");
    starts.iter().any(|start| command.starts_with(start))
        || ["rankwire-benches", "rankwire/mpi"].iter().any(|word| line.contains(word))
}

/// A line without the variables that it sets, or the command whose output it evaluates.
fn command(line: &[String]) -> Vec<String> {
    match line {
        [eval, inner] if eval == "eval" => words(inner.trim_start_matches("$(").trim_end_matches(')')),
        _ => line.iter().skip_while(|word| word.contains('=')).cloned().collect(),
    }
}

pub fn trial(page: &str, words: Vec<String>) -> Trial {
    let (name, words) = (name(page, &words), command(&words));
    let check = move || {
        let flags = &words[1..words.iter().position(|word| word == "--").unwrap_or(words.len())];
        match &*words[0] {
            "rankwire" => parses(Command::new(run::built()?.join("rankwire")), flags),
            "cargo" => parses(Command::new(env!("CARGO")), flags).and_then(|()| names_exist(flags)),
            "sudo" => tests_install(&flags[2..]),
            path => script_takes(path, flags),
        }
    };
    Trial::test(name, check).with_kind("checked")
}

/// Flags are parsed in order, so a last `--help` is reached only if those before it are right.
fn parses(mut program: Command, flags: &[String]) -> Result<(), Failed> {
    output(program.args(flags).arg("--help")).map(drop)
}

fn names_exist(flags: &[String]) -> Result<(), Failed> {
    let metadata = ["metadata", "--no-deps", "--format-version=1"];
    let metadata: Value =
        serde_json::from_slice(&output(Command::new(env!("CARGO")).args(metadata).current_dir(ROOT))?)?;
    let mut packages: Vec<_> = metadata["packages"].as_array().into_iter().flatten().collect();
    for pair in flags.windows(2) {
        let (flag, name) = (&*pair[0], &pair[1]);
        let found = match flag {
            "-p" => {
                let is_dependency = packages
                    .iter()
                    .flat_map(|package| package["dependencies"].as_array().into_iter().flatten())
                    .any(|dependency| dependency["name"] == *name);
                packages.retain(|package| package["name"] == *name);
                is_dependency || !packages.is_empty()
            }
            "--features" => name.split(',').all(|feature| {
                let (owner, feature) = feature.split_once('/').map_or((None, feature), |(owner, it)| (Some(owner), it));
                let mut owners = packages.iter().filter(|package| owner.is_none_or(|owner| package["name"] == owner));
                owners.any(|package| package["features"].get(feature).is_some())
            }),
            "--test" | "--bench" | "--example" | "--bin" => packages
                .iter()
                .flat_map(|package| package["targets"].as_array().into_iter().flatten())
                .any(|target| target["name"] == *name && target["kind"][0] == flag[2..]),
            "--path" => Path::new(ROOT).join(name).join("Cargo.toml").is_file(),
            _ => true,
        };
        if !found {
            return Err(format!("the workspace has nothing for `{flag} {name}`").into());
        }
    }
    Ok(())
}

fn tests_install(packages: &[String]) -> Result<(), Failed> {
    let script = std::fs::read_to_string(Path::new(ROOT).join("tests/run"))?;
    match packages.iter().find(|package| !script.split([' ', '(', ')']).any(|word| word == *package)) {
        Some(package) => Err(format!("tests/run does not install {package}").into()),
        None => Ok(()),
    }
}

/// Each script takes its flags in a `case`.
fn script_takes(path: &str, flags: &[String]) -> Result<(), Failed> {
    let file = Path::new(ROOT).join(path);
    let text = if file.is_dir() { String::new() } else { std::fs::read_to_string(file)? };
    match flags.iter().find(|flag| flag.starts_with('-') && !text.contains(&format!("{flag})"))) {
        Some(flag) => Err(format!("{path} does not take {flag}").into()),
        None => Ok(()),
    }
}
