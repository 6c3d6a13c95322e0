// Collectives in a dry run, whose groups have torch's fake backend.
#pragma once

namespace mydev::dry_run {

// That backend's futures hold nothing, where DDP expects the results, and its results are guesses.
void complete_collectives();

}  // namespace mydev::dry_run
