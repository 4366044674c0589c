//! `groupmm tune`: times the kernels, fits the cost model to those times, and writes a profile.

mod fit;
mod loss;
mod measure;
mod plans;
mod problems;
mod timings;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;

use self::loss::Losses;
use self::measure::{Runner, Source, is_held_out};
use self::timings::{Sample, Target, Timings};
use super::{Outcome, files, progress};
use crate::Device;
use crate::backend::{Backend, ck, cutlass};
use crate::ir::{DeviceInfo, Profile};
use crate::profile::{self, DeviceKind, File};
use crate::settings::{self, ProfileSetting};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The file or folder to write the profile to; by default where selection looks for it
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// Stop timing after this long
    #[arg(long, default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Stop timing after so many problems, if that is sooner
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    problems: Option<u32>,
    /// The seed of the random problems
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Time tiny problems once each, to try the command on the interpreter. Such a profile is useless
    #[arg(long, requires = "output")]
    quick: bool,
    /// Also write the raw times to this file
    #[arg(long, value_name = "FILE")]
    save_timings: Option<PathBuf>,
    /// Time nothing, and use the raw times of this file. It needs no GPU
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["seconds", "problems", "seed", "quick", "save_timings"])]
    from_timings: Option<PathBuf>,
    /// Write no profile, and report what the one in use loses on held-out problems
    #[arg(long, conflicts_with_all = ["output", "quick"])]
    evaluate: bool,
}

fn gpu(arguments: &Arguments) -> Result<Device> {
    let device = Device::preferred()?;
    ensure!(
        !device.is_cpu(),
        "there is no GPU to tune, and the CPU has no kernels to choose among; see `groupmm devices`"
    );
    ensure!(settings::kernel().is_none(), "`tune` chooses its own kernels; unset GROUPMM_KERNEL");
    // An old profile must neither steer the new one nor, if it is damaged, stand in its way.
    device.settle_profile(|| {
        if arguments.evaluate { settings::profile() } else { ProfileSetting::None }
    })?;
    Ok(device)
}

fn time(
    device: Device,
    target: &Target,
    arguments: &Arguments,
    timings: &mut Timings,
) -> Result<()> {
    let &Arguments { seconds, problems, seed, quick, evaluate, .. } = arguments;
    let (start, bar) = (Instant::now(), progress(seconds as usize));
    let (source, mut runner) = (Source::new(target, seed, quick), Runner::new(device, quick)?);
    for index in (0..).filter(|&index| !evaluate || is_held_out(index)) {
        let elapsed = start.elapsed().as_secs();
        if elapsed >= seconds.into() || problems.is_some_and(|most| timings.len() >= most as usize)
        {
            break;
        }
        bar.set_position(elapsed);
        bar.set_message(format!("seconds; {} problems timed", timings.len()));
        if let Some(drawn) = source.draw(index, runner.address()) {
            let problem = json!(drawn.problem);
            let timed = runner.time(drawn, is_held_out(index), timings);
            timed.with_context(|| format!("timing {problem}"))?;
        }
    }
    Ok(())
}

fn read(path: &Path) -> Result<(Target, Timings)> {
    let timings = Timings::parse(&fs::read(path)?)?;
    let backends = cutlass::SHIM.iter().chain(&*ck::SHIM).map(Backend::kernels);
    Ok((timings.target(backends)?, timings))
}

fn write(path: &Path, text: String) -> Result<()> {
    let written = files::replace(path, |file| Ok(fs::write(file, text + "\n")?));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Where the profile goes, if one is to be written. It finds a bad path before the minutes of timing.
fn destination(arguments: &Arguments, device: &DeviceInfo) -> Result<Option<PathBuf>> {
    let cannot_write = |path: &Path| format!("cannot write {}", path.display());
    if let Some(path) = &arguments.save_timings {
        files::ensure_replaceable(path).with_context(|| cannot_write(path))?;
    }
    if arguments.evaluate {
        return Ok(None);
    }
    let setting = arguments.output.clone().map_or_else(settings::profile, ProfileSetting::Named);
    let path = profile::path_for(device, &setting);
    let path = path.context("there is no home folder for the profile; give --output")?;
    if let Some(folder) = path.parent().filter(|_| !matches!(setting, ProfileSetting::Named(_))) {
        fs::create_dir_all(folder).with_context(|| cannot_write(&path))?;
    }
    files::ensure_replaceable(&path).with_context(|| cannot_write(&path))?;
    for timings in arguments.save_timings.iter().chain(&arguments.from_timings) {
        ensure!(
            files::resolved(&path)? != files::resolved(timings)?,
            "{} is for the timings; writing the profile to it would lose them",
            path.display()
        );
    }
    Ok(Some(path))
}

/// The profile's text, and the profile as a later process will read it.
fn fitted(target: &Target, samples: &[&Sample], path: &Path) -> Result<(String, Profile)> {
    let (Target { device, kernels }, bar) =
        (target, progress(fit::ITERATIONS).with_message("fitting"));
    let file = File::new(&fit::fit(target, samples, || bar.inc(1)), device, kernels);
    let text = serde_json::to_string_pretty(&file)?;
    let reread = File::parse(text.as_bytes()).and_then(|it| it.resolve(path, device, kernels));
    Ok((text, reread.map_err(|cause| anyhow!("the fit failed: {cause}"))?.0))
}

/// Reads the timings, or takes them. The path is that of [`destination`].
fn timings(arguments: &Arguments) -> Result<(Target, Timings, Option<PathBuf>)> {
    if let Some(file) = &arguments.from_timings {
        let (target, timings) = read(file).with_context(|| file.display().to_string())?;
        let path = destination(arguments, &target.device)?;
        return Ok((target, timings, path));
    }
    let device = gpu(arguments)?;
    let target = Target { device: device.info().clone(), kernels: device.backend().kernels() };
    let (path, mut timings) = (destination(arguments, &target.device)?, Timings::new(&target));
    let timed = time(device, &target, arguments, &mut timings);
    // What came before a failure is worth keeping too.
    if let Some(file) = arguments.save_timings.as_ref().filter(|_| timings.len() > 0) {
        write(file, serde_json::to_string(&timings)?)?;
    }
    timed.map(|()| (target, timings, path))
}

pub(super) fn tune(arguments: &Arguments) -> Result<Outcome> {
    let start = Instant::now();
    let (target, timings, path) = timings(arguments)?;
    let (samples, unusable) = timings.samples(&target);
    if unusable > 0 {
        eprintln!("warning: {unusable} times are left out, since this build has other kernels");
    }
    let (held_out, seen): (Vec<_>, Vec<_>) = samples.iter().partition(|it| it.is_held_out);
    let count = samples.len();
    ensure!(
        !held_out.is_empty() && (arguments.evaluate || !seen.is_empty()),
        "{count} problems are too few to hold some out of a fit; time more of them"
    );
    let (text, profile) = match &path {
        Some(path) => fitted(&target, &seen, path).map(|(text, it)| (Some(text), Some(it)))?,
        None => (None, profile::find(&target.device, target.kernels, &settings::profile())?),
    };
    let shown = profile.as_ref().map(|it| it.path.display().to_string());
    let losses = Losses::of(&target, profile, &held_out);
    // Nobody would notice that the profile which every program reads had made it slower.
    let is_refused = text.is_some() && arguments.output.is_none() && losses.is_profile_worse();
    let written = path.zip(text).filter(|_| !is_refused).map(|(path, text)| write(&path, text));
    let is_written = written.transpose()?.is_some();

    let verdict = match &shown {
        _ if is_refused => "FAILED: the fit chooses worse than the built-in parameters, so it was \
                            not written. Was other work using the GPU?"
            .into(),
        Some(path) if is_written => format!("wrote {path}"),
        Some(path) => format!("the profile is {path}"),
        None => "no profile is in use".into(),
    };
    let (kind, seconds) = (DeviceKind::from(&target.device), start.elapsed().as_secs_f64());
    let text = format!(
        "{kind}: {count} problems in {seconds:.0} s\nThe mean time lost to the fastest plan, on \
         those that were held out:\n{}\n{verdict}",
        losses.table(),
    );
    let json = json!({
        "name": kind.name, "problems": count, "seconds": seconds, "profile": shown,
        "written": is_written, "held_out": losses,
    });
    Ok(Outcome { text, json, succeeded: !is_refused })
}

#[cfg(test)]
mod tests;
