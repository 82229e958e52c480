/* To keep the search small, a block runs without interruption until it must wait or it yields. It
 * yields before it completes its accesses, and before it polls a header, which a peer could
 * overwrite.
 *
 * That hides no bug. An access stays in flight until the block's next fence or its kernel's end, so
 * making it sooner only gives it more to conflict with. EVERY_STEP does not rely on this argument,
 * and has many times the states. */

#ifdef EVERY_STEP
#define between_yields
#define yield() skip
#else
/* In Promela, a rendezvous interrupts an atomic sequence and lets other processes run. */
chan scheduler = [0] of { bit };
#define between_yields atomic
#define yield() scheduler ! true
#endif
