/* The plugin's one thread, which calls a function every second. */
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "plugin.h"

static void (*tick)(void);
static pthread_t thread;
static pid_t owner;
static sem_t stop;

static void *run(void *unused)
{
	struct timespec next;

	for (;;) {
		clock_gettime(CLOCK_REALTIME, &next);
		next.tv_sec++;
		if (!sem_timedwait(&stop, &next))
			return unused;
		tick();
	}
}

void start_ticker(void (*each_second)(void))
{
	sigset_t all, before;

	tick = each_second;
	sem_init(&stop, 0, 0);
	/* Signals are for Slurm's own threads. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	owner = pthread_create(&thread, NULL, run, NULL) ? 0 : getpid();
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void stop_ticker(void)
{
	if (owner != getpid())
		return;
	sem_post(&stop);
	pthread_join(thread, NULL);
	owner = 0;
}
